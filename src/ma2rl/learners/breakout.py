"""A way out for a team that keeps losing: for a while, its rewards get an entropy bonus.

As in maximum-entropy RL (Haarnoja et al. 2018), the bonus is in the reward, so it also pays to
stay alive. Noise on the logits that lasts a rollout finds the detours on which the team does, and
as the bonus fades, it learns to fight from there. Nothing tells whether there is more to find, so
the policy from before stands for the run until the team catches up.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ma2rl.backend.placement import max_over_devices
from ma2rl.core.network import ActorCritic
from ma2rl.core.trees import host_zeros
from ma2rl.core.types import Outcome
from ma2rl.learners.base import ByTask, UpdateConfig
from ma2rl.nn import Scaling
from ma2rl.nn.layers import parameter

# In steps: plain learning, and then a breakout if one is due. The two take turns.
PATIENCE, LENGTH = 204_800, 409_600
# The steps over which the win rate is averaged.
WINDOW = 20_000
# A breakout must end within this share of the run, so that the task itself has the last word.
LATEST = 0.7
# Win rates: a breakout begins under the first, and its bonus is gone by the second.
LOSING, WINNING = 0.5, 0.8
# The bonus for each nat, in deviations of the advantages. It falls geometrically.
FIRST_BONUS, LAST_BONUS = 0.45, 0.04
# The scale of the Gumbel noise on each logit. It must outweigh a confident policy.
LOGIT_NOISE = 3.0

Weights = tuple[ActorCritic, Scaling | None]


class Breakout(eqx.Module):
    wins: ByTask
    episodes: ByTask
    """Both are decaying sums."""
    deviation: ByTask
    """Of the advantages, as a breakout began. Zero for a task that is not in one."""
    shaped: ByTask
    """1 once rewards have varied before an episode's end. Only such rewards can lure a team."""
    kept_rate: Float[Array, ""]
    """A lower bound on the mean win rate of `kept`. Zero if there is nothing to fall back on."""
    kept: Weights

    @staticmethod
    def initial(tasks: int, weights: Weights) -> "Breakout":
        zeros = parameter(np.zeros(tasks))
        return Breakout(zeros, zeros, zeros, zeros, parameter(np.zeros(())), host_zeros(weights))

    @property
    def win_rate(self) -> ByTask:
        return self.wins / self.episodes.clip(1e-9)

    @property
    def behind(self) -> Bool[Array, ""]:
        """Whether the team wins less than it did before a breakout."""
        return self.win_rate.mean(-1) < self.kept_rate

    def before(
        self, config: UpdateConfig, updates: Int[Array, ""], deviation: ByTask, weights: Weights
    ) -> "Breakout":
        """As it stands for the update that follows `updates` others, and starts from `weights`.

        `deviation` is zero for a task without wins.
        """
        age, length = _age(config, updates)
        ends = (updates + length) * float(config.steps_per_update)
        due = (age == 0) & (ends <= LATEST * config.total_steps)
        deviation = deviation * self.shaped * (due & (self.win_rate < LOSING))
        # Less two standard errors, so that a lucky win or two do not count.
        sure_rate = (self.wins - 2 * jnp.sqrt(self.wins)).clip(0) / self.episodes.clip(1e-9)
        keeping = (age <= 0) & ~self.behind
        return replace(
            self,
            deviation=jnp.where(age > 0, self.deviation, deviation),
            kept_rate=jnp.where(keeping, deviation.any() * sure_rate.mean(), self.kept_rate),
            kept=jax.tree.map(lambda *x: jnp.where(keeping & due, *x), weights, self.kept),
        )

    def bonus(self, config: UpdateConfig, updates: Int[Array, ""]) -> ByTask:
        """For each nat of a whole team's mean entropy."""
        age, length = _age(config, updates)
        rate = FIRST_BONUS * (LAST_BONUS / FIRST_BONUS) ** (age / length)
        return rate * self.deviation * jnp.maximum(1 - self.win_rate / WINNING, 0)

    def after(
        self, config: UpdateConfig, wins: ByTask, episodes: ByTask, outcomes: Sequence[Outcome]
    ) -> "Breakout":
        """With one rollout of each task."""
        decay = math.exp(-config.steps_per_update / WINDOW)
        shaped = jnp.maximum(self.shaped, max_over_devices(jnp.array([*map(_is_shaped, outcomes)])))
        wins, episodes = decay * self.wins + wins, decay * self.episodes + episodes
        return replace(self, wins=wins, episodes=episodes, shaped=shaped)


def fits(config: UpdateConfig) -> bool:
    """Whether a run is long enough for a breakout."""
    return LATEST * config.total_steps >= PATIENCE + LENGTH


def logit_noise(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "env agent score"]:
    """For every other environment. It lasts a rollout, so that an agent keeps to a course."""
    odd = np.arange(shape[0]) % 2
    return jax.random.gumbel(key, shape) * LOGIT_NOISE * odd[:, None, None]


def _age(config: UpdateConfig, updates: Int[Array, ""]) -> tuple[Array, int]:
    """In updates: since the latest chance of a breakout, negative between them, and its length."""
    patience, length = (math.ceil(steps / config.steps_per_update) for steps in (PATIENCE, LENGTH))
    return updates % (patience + length) - patience, length


def _is_shaped(outcome: Outcome) -> Float[Array, ""]:
    rewards: Any = outcome.reward.sum(-1) if outcome.by_agent else outcome.reward
    highest = rewards.max(where=~outcome.done, initial=-jnp.inf)
    return jnp.float32(highest > rewards.min(where=~outcome.done, initial=jnp.inf))
