"""One side of a `ParallelEnv`, and the opponent that plays the other."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ma2rl.core.bots import Bot
from ma2rl.core.types import Layout, Size
from ma2rl.envs.adapters.host_translators import HostTranslator
from ma2rl.envs.adapters.petting_zoo import checked_step
from ma2rl.envs.adapters.reader import ACTIVE_AGENT, ByAgent
from ma2rl.envs.adapters.sides import Sides, at_random
from ma2rl.envs.adapters.team import PlayerFactory, Team, Translator
from ma2rl.envs.adapters.team_actions import Agent
from ma2rl.envs.adapters.wrapper import Wrapper

# The others may never finish. They get this many steps in a row without the team.
MOST_STEPS_ALONE = 1000


class Side(Wrapper):
    """An environment as if it had only these agents."""

    def __init__(self, env: Any, members: Collection[Agent]) -> None:
        super().__init__(env)
        self.possible_agents, self._members = list(members), set(members)

    @property
    def agents(self) -> list[Agent]:
        return [agent for agent in self.env.agents if agent in self._members]

    def own(self, values: ByAgent) -> ByAgent:
        return {agent: value for agent, value in values.items() if agent in self._members}


class Opposed(Side):
    """The team's side. While none of it acts, the others play on within one step of the team's.

    An agent may come back, or be paid and told that it won when the game ends.
    """

    def __init__(self, task: str, env: Any, sides: Sides) -> None:
        team, self.others = sides.split(task, env.possible_agents)
        super().__init__(env, team)
        self._task, self._theirs, opponent = task, Side(env, self.others), sides.opponent
        self._opponent: _Rival | _Scripted = (
            _Scripted(self._theirs, opponent)
            if isinstance(opponent, Bot)
            else _Rival(HostTranslator(task, self._theirs), opponent or at_random)
        )

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[ByAgent, ...]:
        self._heard = self.env.reset(seed=seed)
        # Its draws must not repeat those that the environment makes from the same seed.
        self._opponent.reset(None if seed is None else seed + 2**32)
        observations, infos = map(self.own, self._heard)
        observations, self._owed, *_, infos = self._played_on(observations, {}, {}, {}, infos)
        return observations, infos

    def step(self, actions: ByAgent) -> tuple[ByAgent, ...]:
        observations, rewards, *rest = self._step(actions)
        rewards, self._owed = _added(self._owed, rewards), {}
        return self._played_on(observations, rewards, *rest)

    def _step(self, actions: ByAgent) -> tuple[ByAgent, ...]:
        theirs = self._opponent.act(*self._heard) if self._theirs.agents else {}
        both = {**theirs, **actions}
        answer = self.env.step({agent: both[agent] for agent in self.env.agents if agent in both})
        observations, *_, infos = checked_step(self._task, answer)
        self._heard = observations, infos
        return tuple(map(self.own, answer))

    def _played_on(self, *answer: ByAgent) -> tuple[ByAgent, ...]:
        """A step's answer, with what follows until one of the team acts or the game ends."""
        observations, rewards, terminations, truncations, infos = map(dict, answer)
        for _ in range(MOST_STEPS_ALONE):
            if self.agents or not self.env.agents:
                break
            seen, paid, terminated, truncated, told = self._step({})
            observations |= seen
            rewards = _added(rewards, paid)
            for agent in self.agents:  # What it was told as it left no longer holds.
                terminations[agent], truncations[agent], infos[agent] = False, False, {}
            terminations |= {agent: True for agent, flag in terminated.items() if flag}
            truncations |= {agent: True for agent, flag in truncated.items() if flag}
            for agent, info in told.items():
                if isinstance(info, Mapping):
                    infos[agent] = {**(infos.get(agent) or {}), **info}
        return observations, rewards, terminations, truncations, infos

    def face(self, weights: Sequence[np.ndarray]) -> None:
        assert isinstance(self._opponent, _Rival)
        self._opponent.take_on(weights)


def _added(rewards: ByAgent, more: ByAgent) -> dict[Agent, Any]:
    both = (a for a in more if rewards.get(a) is not None and more[a] is not None)
    return {**more, **rewards, **{agent: rewards[agent] + more[agent] for agent in both}}


class _Rival(Team):
    def __init__(self, translator: Translator, make_player: PlayerFactory) -> None:
        super().__init__(translator, make_player)
        self._make_first = make_player

    def take_on(self, weights: Sequence[np.ndarray]) -> None:
        """Only leaves cross between processes, since a plug-in's classes may not pickle."""

        def make_player(layout: Layout, size: Size) -> Any:
            first = self._make_first(layout, size)
            return jax.tree.unflatten(jax.tree.structure(first), weights)

        self._make_player, self._player = make_player, None


class _Scripted:
    def __init__(self, side: Side, bot: Bot) -> None:
        self._side, self._choose = side, bot.find()

    def reset(self, seed: int | None) -> None:
        pass

    def act(self, observations: ByAgent, infos: ByAgent) -> ByAgent:
        movers = (a for a in self._side.agents if infos.get(a, {}).get(ACTIVE_AGENT, a) == a)
        return {agent: self._choose(agent, observations[agent]) for agent in movers}
