"""The settings of every run, each with its default, range and help. Each is a flag and a key.

This module imports no JAX, so that `--help` and mistakes in settings are quick.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ma2rl.core.errors import InputError
from ma2rl.core.fields import converted, fields_of, parse_count, setting

MAX_SEED = 2**32 - 1
MAX_STEPS = 10**12
MAX_EPISODES = 10**6
# The unit of `warmup_updates`: an update with the default envs and horizon.
STEPS_PER_DEFAULT_UPDATE = 2048


RewardMode = Literal["mean", "sum", "own"]


@dataclass(frozen=True)
class RunSettings:
    """What to train, for how long, and what to record."""

    tasks: tuple[str, ...] = setting((), "Tasks to play, such as spread:3 or smax:2s3z.")
    data: tuple[str, ...] = setting((), "Folders of recorded play to learn from, too or instead.")
    algo: str = setting(
        "ma2rl",
        "ma2rl, ma2rl-no-de, ma2rl-no-re, ma2rl-no-mae, dt2gs, updet, asn, mappo, ma2cl, "
        "maskma, pqn-vdn, qmix, masac, an installed plug-in, or file.py:NAME.",
    )
    preset: Literal["default", "paper"] = setting("default", "Our best settings, or the paper's.")
    steps: int = setting(
        500_000, "Environment steps, summed over tasks: 500k, 2M or 5e5.", low=1, high=MAX_STEPS
    )
    seed: int = setting(0, "Seed of the weights and of every random draw.", high=MAX_SEED)
    init_from: str = setting(
        "", "A policy to fine-tune: a run folder, a .safetensors file or pretrained:NAME."
    )
    team: str = setting(
        "", "The agents that learn and are scored, as a shell pattern such as 'adversary_*'."
    )
    opponent: str = setting(
        "",
        "Who plays the other side: a policy, self, file.py:function or scripted:random. "
        "By default that last, or in SMAX its script.",
    )
    eval_tasks: tuple[str, ...] = setting((), "Tasks to score greedily while training.")
    eval_count: int = setting(10, "Evenly spaced evaluations, after one at step 0.", low=1)
    eval_episodes: int = setting(128, "Episodes per task and evaluation.", low=1, high=MAX_EPISODES)
    eval_sample: bool = setting(False, "Also score sampled play while training.")
    devices: int = setting(0, "Most devices to split environments over; 0 for all.", high=4096)
    workers: int = setting(
        0, "Processes that step host simulators; 0 lets ma2rl choose.", high=4096
    )
    in_process: bool = setting(False, "Step host simulators in this process, as for debugging.")
    stall_seconds: float = setting(120.0, "How long a host simulator may take to answer.", low=0.1)
    checkpoint_seconds: float = setting(30.0, "Wall time between checkpoints.")
    tensorboard: bool = setting(False, "Also log to TensorBoard, in the run folder.")

    @property
    def self_play(self) -> bool:
        return self.opponent == "self"


@dataclass(frozen=True)
class LearnSettings:
    """How every algorithm learns."""

    envs: int = setting(64, "Parallel episodes, shared equally by the tasks.", low=1, high=65_536)
    horizon: int = setting(32, "Steps per environment and update.", low=1, high=10_000)
    chunk: int = setting(8, "Steps that gradients flow back through memory.", low=1, high=10_000)
    epochs: int = setting(3, "Times that each step is learned from.", low=1, high=100)
    minibatches: int = setting(8, "Gradient steps per epoch.", low=1, high=4096)
    learning_rate: float = setting(
        3e-3, "Adam's rate at the start. Some baselines have their own.", high=1
    )
    final_rate: float = setting(0.05, "Share of the rate left at the end.", high=1)
    warmup_updates: int = setting(
        10, "When fine-tuning, the actor's rate rises over this many times 2,048 steps."
    )
    max_gradient_norm: float = setting(1.0, "Gradient clip, for each network.", low=1e-6)
    gamma: float = setting(0.99, "Discount. Spread's default is 0.9.", high=1)
    gae_lambda: float = setting(
        0.95, "Lambda of GAE or of Q(lambda). Spread's default is 0.85.", high=1
    )
    truncation: Literal["end", "bootstrap"] = setting(
        "end", "Whether a time limit ends the return, or cuts a task that goes on for ever."
    )
    stagger: bool = setting(True, "Spread long episodes over their length, by restarting some.")
    reward: Literal["auto", "mean", "sum", "own"] = setting(
        "auto",
        "What an agent learns from, where rewards differ by agent. "
        "auto is sum for a Gymnasium environment, and else mean.",
    )
    credit: Literal["auto", "team", "agent"] = setting(
        "auto",
        "Learn from the team's reward, or from each agent's part in it, if the task tells that. "
        "auto is agent for PPO, where rows are cut to neighbours.",
    )
    scale_features: bool = setting(True, "Find each column's origin and scale while training.")
    agent_ids: bool = setting(
        True, "Give a new policy's agents ids, if some of them start out seeing exactly the same."
    )
    centre_rewards: bool = setting(True, "Learn from rewards less their mean. The best play stays.")
    value_decay: float = setting(0.9, "Decay per update of the value normaliser.", high=1)
    initial_value: float = setting(
        0.0,
        "Return that a new critic expects. A high one makes staying alive look good at first.",
        low=-1_000_000,
        high=1_000_000,
    )
    imitation: Literal["plain", "weighted"] = setting(
        "plain", "With --data: copy every action alike, or favour those that turned out well."
    )
    imitation_temperature: float = setting(
        1.0, "With weighted imitation: lower favours the best actions more.", low=0.01
    )
    imitation_weight: float = setting(1.0, "With --data and --tasks: weight of imitation's loss.")

    def __post_init__(self) -> None:
        if self.horizon % self.chunk:
            raise InputError(
                f"horizon ({self.horizon}) must be a multiple of chunk ({self.chunk}), "
                f"such as {math.ceil(self.horizon / self.chunk) * self.chunk}."
            )
        chunks = self.chunks_per_env
        if (total := self.envs * chunks) % self.minibatches:
            fewer = max(count for count in range(1, self.minibatches) if total % count == 0)
            raise InputError(
                f"minibatches ({self.minibatches}) must divide the {total} chunks of a rollout "
                f"({self.envs} envs, {chunks} chunks each). Try minibatches = {fewer}, "
                f"or envs = {math.ceil(self.envs / self.minibatches) * self.minibatches}."
            )

    @property
    def chunks_per_env(self) -> int:
        return self.horizon // self.chunk

    @property
    def kept_successors(self) -> int:
        """How many of a rollout's last steps may bootstrap from where they led."""
        return self.horizon if self.truncation == "bootstrap" else 1

    def envs_per_task(self, tasks: int) -> int:
        """An equal share of `envs`, rounded up so that every minibatch holds every task."""
        if tasks == 1:
            return self.envs
        # Twice the least that would do, so that two devices can always share the work.
        unit = 2 * self.minibatches // math.gcd(self.minibatches, self.chunks_per_env)
        return math.ceil(self.envs / tasks / unit) * unit


# These say how to use the machine, and may change when a run is resumed.
MACHINE_SETTINGS = (
    "devices",
    "workers",
    "in_process",
    "stall_seconds",
    "checkpoint_seconds",
    "tensorboard",
)

FIELDS = fields_of(RunSettings) | fields_of(LearnSettings)


def checked(values: Mapping[str, Any]) -> dict[str, Any]:
    """Some of the settings of every run, as a person typed them."""
    return converted(values, FIELDS)


def parse_episodes(value: object) -> int | None:
    return None if value is None else parse_count("episodes", value, low=1, high=MAX_EPISODES)
