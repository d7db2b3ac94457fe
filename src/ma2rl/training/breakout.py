"""A way out for a team that keeps losing: for a while, it is paid for its entropy.

That pay is in the reward, so it also pays to stay alive. Held noise finds the long detours on
which a team does, and as the pay fades, the team learns to fight from there. Nothing tells whether
there is more to find, so the policy from before stands for the run until the team catches up.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float

from ma2rl.core.network import ActorCritic
from ma2rl.core.trees import host_zeros
from ma2rl.core.types import Outcome
from ma2rl.nn import Scaling
from ma2rl.objectives.returns import Tally

# In updates: plain learning, and then a breakout if one is due. The two take turns.
PATIENCE, LENGTH = 100, 200
# A breakout must end within this share of the run, so that the task itself has the last word.
LATEST = 0.7
# Win rates: a breakout begins under the first, and its pay is gone by the second.
LOSING, WINNING = 0.5, 0.8
# Pay for each nat, in spreads of the advantages. It falls geometrically.
FIRST_PAY, LAST_PAY = 0.45, 0.04
DECAY = 0.9

ByTask = Float[np.ndarray, "*seed task"]
Weights = tuple[ActorCritic, Scaling | None]


class Breakout(eqx.Module):
    wins: ByTask
    episodes: ByTask
    """Both are decaying sums."""
    spread: ByTask
    """Of the advantages, as a breakout began. Zero for a task that is not in one."""
    shaped: ByTask
    """1 once rewards have varied before an episode's end. Only such rewards can lure a team."""
    kept_rate: Float[np.ndarray, "*seed"]
    """A lower bound on the mean win rate of `kept`. Zero if there is nothing to fall back on."""
    kept: Weights

    @staticmethod
    def blank(tasks: int, weights: Weights) -> "Breakout":
        wins, episodes, spread, shaped = np.zeros((4, tasks), np.float32)
        return Breakout(
            wins, episodes, spread, shaped, np.zeros((), np.float32), host_zeros(weights)
        )

    @property
    def win_rate(self) -> ByTask:
        return self.wins / np.maximum(self.episodes, 1e-9)

    def before(
        self,
        updates: int,
        total: int,
        spread: ByTask,
        has_wins: Bool[np.ndarray, " task"],
        weights: Weights,
        envs: int,
    ) -> "Breakout":
        """As it stands for the update that follows `updates` others, and starts from `weights`.

        The sums are of means over `envs` environments.
        """
        if (age := _age(updates)) > 0:
            return self
        due = age == 0 and updates + LENGTH <= LATEST * total
        spread = spread * self.shaped * (due & has_wins & (self.win_rate < LOSING))
        # Less two standard errors, so that a lucky win or two do not count.
        sure_wins = np.maximum(self.wins - 2 * np.sqrt(self.wins / envs), 0)
        fresh = spread.any(-1) * (sure_wins / np.maximum(self.episodes, 1e-9)).mean(-1)
        kept = _where(~self.behind, jax.device_get(weights), self.kept) if due else self.kept
        kept_rate = np.where(self.behind, self.kept_rate, fresh)
        return replace(self, spread=spread, kept_rate=kept_rate, kept=kept)

    def pay(self, updates: int) -> ByTask:
        rate = FIRST_PAY * (LAST_PAY / FIRST_PAY) ** (_age(updates) / LENGTH)
        return rate * self.spread * np.maximum(1 - self.win_rate / WINNING, 0)

    def after(self, tally: Tally, outcomes: Sequence[Outcome]) -> "Breakout":
        """Each task's `outcomes` are under the axes `*seed time env`."""
        wins, episodes = DECAY * self.wins + tally.wins, DECAY * self.episodes + tally.episodes
        shaped = np.maximum(self.shaped, np.stack(list(map(_is_shaped, outcomes)), axis=-1))
        return replace(self, wins=wins, episodes=episodes, shaped=shaped)

    def better_of(self, weights: Weights) -> Weights:
        """Those being trained, unless they win less than the ones from before a breakout."""
        return _where(self.behind, self.kept, weights)

    @property
    def behind(self) -> Bool[np.ndarray, "*seed"]:
        return np.asarray(self.win_rate.mean(-1) < self.kept_rate)


def _age(updates: int) -> int:
    """Updates since the latest chance of a breakout. Negative between them."""
    return updates % (PATIENCE + LENGTH) - PATIENCE


def _is_shaped(outcome: Outcome) -> Bool[np.ndarray, "*seed"]:
    rewards: Any = outcome.reward.sum(-1) if outcome.by_agent else outcome.reward
    going_on: Any = {"axis": (-2, -1), "where": ~outcome.done}
    return np.asarray(
        rewards.max(**going_on, initial=-np.inf) > rewards.min(**going_on, initial=np.inf)
    )


def _where(seeds: Bool[np.ndarray, "*seed"], these: Weights, others: Weights) -> Weights:
    def chosen(this: np.ndarray, other: np.ndarray) -> np.ndarray:
        return np.where(np.expand_dims(seeds, tuple(range(seeds.ndim, this.ndim))), this, other)

    weights: Weights = jax.tree.map(chosen, these, others)
    return weights
