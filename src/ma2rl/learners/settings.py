"""Each learner's own settings. This module imports no JAX."""

from dataclasses import dataclass

from ma2rl.core.fields import setting


@dataclass(frozen=True)
class PPOSettings:
    """MAPPO, by which every algorithm but pqn-vdn, qmix and masac learns."""

    clip: float = setting(0.2, "PPO's clip range.", low=1e-6, high=1)
    clip_value: bool = setting(False, "Clip the critic's change as well.")
    entropy_weight: float = setting(0.01, "Weight of the entropy bonus.")
    breakout: bool = setting(
        True, "Where a task has wins and the team keeps losing, explore much harder for a while."
    )


@dataclass(frozen=True)
class ContrastSettings(PPOSettings):
    """For ma2cl."""

    contrast_weight: float = setting(0.01, "Weight of the contrastive loss.")
    target_rate: float = setting(
        0.01, "How far the target encoder follows, for each gradient step.", high=1
    )


@dataclass(frozen=True)
class QSettings:
    """For pqn-vdn and qmix."""

    epsilon: float = setting(0.05, "Chance of a random action, once it has fallen from 1.", high=1)
    epsilon_share: float = setting(0.1, "Share of the run over which it falls.", low=1e-6, high=1)


@dataclass(frozen=True)
class ReplaySettings:
    """For qmix and masac."""

    buffer_steps: int = setting(100_000, "Most steps in the replay buffer.", low=1, high=10**9)
    buffer_gib: float = setting(2.0, "Most GiB that the replay buffer takes.", low=1e-6, high=4096)
