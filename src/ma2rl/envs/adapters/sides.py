"""`--team` and `--opponent`: which agents learn, and who plays the rest."""

import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ma2rl.core.bots import Bot
from ma2rl.core.errors import InputError
from ma2rl.core.players import Player, Random
from ma2rl.core.types import Layout, Size
from ma2rl.envs.adapters.team import PlayerFactory
from ma2rl.envs.adapters.team_actions import Agent

NAMES_SHOWN = 8
EVERYONE = "*"
"""As `--team`, it says that all agents are one team, whatever their rewards suggest."""


def at_random(layout: Layout, size: Size) -> Player:
    return Random(layout.action_space)


@dataclass(frozen=True)
class Sides:
    team: str = ""
    """A shell pattern. Without one, every agent is in the team."""
    opponent: PlayerFactory | Bot | None = None
    """Without one, the others play at random, or by a built-in task's own script."""

    @property
    def is_one(self) -> bool:
        return self.team in ("", EVERYONE) and self.opponent is None

    def split(self, task: str, agents: Sequence[Agent]) -> tuple[list[Agent], list[Agent]]:
        """The team, and the others."""
        if self.opponent and not self.team:
            raise InputError(
                "An opponent plays the agents outside --team, so give that too. "
                f"The agents of {task} are {listed(agents)}."
            )
        team = [agent for agent in agents if fnmatch.fnmatchcase(str(agent), self.team or EVERYONE)]
        others = [agent for agent in agents if agent not in team]
        if not team:
            raise InputError(
                f"No agent of {task} matches --team {self.team!r}. They are {listed(agents)}."
            )
        if not others and self.opponent not in (None, at_random):
            raise InputError(
                f"No agent of {task} is left for the opponent. "
                f"Say with --team which of them are the team: {listed(agents)}."
            )
        return team, others

    def arranged(self, task: str, env: Any) -> Any:
        """A built-in task, against the opponent."""
        if self.is_one or getattr(env, "other_side", None) is None:
            self.check_none(task)
            return env
        if self.team not in ("", EVERYONE) or self.opponent is None:
            raise InputError(f"{task} takes no --team: the team is the first side in its name.")
        if isinstance(self.opponent, Bot):
            raise InputError(f"The opponent in {task} is a policy, self or scripted:random.")
        return env.against(self.opponent(env.layout, env.other_side))

    def check_none(self, task: str) -> None:
        if not self.is_one:
            raise InputError(
                f"{task} has one side, so it takes no --team or --opponent. They are for SMAX, or "
                "an environment of PettingZoo, Gymnasium, JaxMARL or Jumanji."
            )


def listed(agents: Sequence[Agent]) -> str:
    names = list(map(str, agents))
    if len(names) > NAMES_SHOWN:
        names[NAMES_SHOWN // 2 : -NAMES_SHOWN // 2] = ["..."]
    return ", ".join(names)


ONE_SIDE = Sides()
