"""A way out for a team that keeps losing: for a while, it is paid for its entropy.

That pay is in the reward, so it also pays to stay alive. Held noise finds the long detours on
which a team does, and as the pay fades, the team learns to fight from there.
"""

from dataclasses import replace

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float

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


class Breakout(eqx.Module):
    wins: ByTask
    episodes: ByTask
    """Both are decaying sums."""
    spread: ByTask
    """Of the advantages, as a breakout began. Zero for a task that is not in one."""

    @staticmethod
    def blank(tasks: int) -> "Breakout":
        return Breakout(*np.zeros((3, tasks), np.float32))

    @property
    def win_rate(self) -> ByTask:
        return self.wins / np.maximum(self.episodes, 1e-9)

    def before(
        self, updates: int, total: int, spread: ByTask, has_wins: Bool[np.ndarray, " task"]
    ) -> "Breakout":
        """As it stands for the update that follows `updates` others."""
        if (age := _age(updates)) > 0:
            return self
        due = age == 0 and updates + LENGTH <= LATEST * total
        return replace(self, spread=spread * (due & has_wins & (self.win_rate < LOSING)))

    def pay(self, updates: int) -> ByTask:
        rate = FIRST_PAY * (LAST_PAY / FIRST_PAY) ** (_age(updates) / LENGTH)
        return rate * self.spread * np.maximum(1 - self.win_rate / WINNING, 0)

    def after(self, tally: Tally) -> "Breakout":
        wins, episodes = DECAY * self.wins + tally.wins, DECAY * self.episodes + tally.episodes
        return replace(self, wins=wins, episodes=episodes)


def _age(updates: int) -> int:
    """Updates since the latest chance of a breakout. Negative between them."""
    return updates % (PATIENCE + LENGTH) - PATIENCE
