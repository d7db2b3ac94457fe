"""Between a team's arrays and a host environment's own dicts or tuples, a step at a time."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool

from ma2rl.core.errors import InputError
from ma2rl.core.types import Observation
from ma2rl.envs.adapters.entity_wrapper import EntityWrapper
from ma2rl.envs.adapters.gymnasium_team import GymnasiumTeam
from ma2rl.envs.adapters.petting_zoo import open_reader
from ma2rl.envs.adapters.reader import ACTIVE_AGENT, ByAgent, Reader
from ma2rl.envs.adapters.rllib import RLlibTeam
from ma2rl.envs.adapters.team import Translator
from ma2rl.envs.adapters.team_actions import Agent
from ma2rl.envs.adapters.turns import TellingTurns, has_ended
from ma2rl.envs.adapters.wrapper import Wrapper


class HostTranslator(Translator):
    """With `rows`, observations that are tables are read as `entity_rows=true` reads them."""

    def __init__(self, task: str, env: Any, *, rows: bool = False) -> None:
        self._task, self._env, self._rows = task, env, rows
        self._reader: Reader | None = None
        self._tables: EntityWrapper | None = None

    def begin_episode(self) -> None:
        if self._reader is not None:
            self._reader.begin_episode()

    def read(self, observations: Any, infos: Any) -> Observation:
        if not (isinstance(observations, Mapping) and isinstance(infos, Mapping | None)):
            raise InputError("Give act the environment's own observations and infos: two dicts.")
        if not (agents := [agent for agent in self._env.agents if agent in observations]):
            raise InputError("No agent of the team has an observation and is in env.agents.")
        observations = {agent: observations[agent] for agent in agents}
        if self._reader is None and self._rows and _are_tables(observations):
            # The inner wrapper keeps a turn-based environment from being converted.
            self._env = self._tables = EntityWrapper(Wrapper(self._env))
        if self._tables is not None:
            observations = self._tables.converted(observations)
        if self._reader is None:
            self._reader = open_reader(self._task, self._env, observations, with_state=False)
            self._reader.begin_episode()
            self.layout, self.size = self._reader.shapes.layout, self._reader.shapes.size
        self.lacks_infos = (
            infos is None and bool(self.layout.own_options) and not _hold_masks(observations)
        )
        self._acting = self._reader.assign_slots(agents)
        seen = self._reader.read(self._acting, observations, infos or {})
        if breaches := self._reader.breaches:
            self._reader.breaches, (breach, *_) = [], breaches
            raise InputError(f"For {breach.agent}: {breach.problem}\n  Fix: {breach.fix}")
        return seen

    def write(self, codes: np.ndarray) -> Any:
        assert self._reader is not None
        return self._reader.actions(self._acting, codes)

    def waiting(self) -> Bool[np.ndarray, " agent"]:
        assert self._reader is not None
        waiting, slots = super().waiting(), self._reader.slots
        for agent in slots.keys() & set(self._env.agents) - set(self._acting):
            waiting[slots[agent]] = True
        return waiting


class CycleTranslator(HostTranslator):
    """For PettingZoo's `agent_iter`, in which an agent that has ended has one more turn."""

    def forced_actions(self, ended: frozenset[Agent]) -> Any:
        env = self._env
        if has_ended(env, mover := env.agent_selection):
            return {mover: None} if mover in env.agents else {}
        return {} if all(has_ended(env, agent) for agent in env.agents) else None

    def read(self, observations: Any, infos: Any) -> Observation:
        return super().read(observations, infos or self._env.infos)


class TurnTranslator(CycleTranslator):
    """For a game that trains a turn at a time, in which those that wait also observe."""

    def read(self, observations: Any, infos: Any) -> Observation:
        env = self._env
        watched = {agent: env.observe(agent) for agent in env.agents if not has_ended(env, agent)}
        turn = {agent: {**env.infos[agent], ACTIVE_AGENT: env.agent_selection} for agent in watched}
        return super().read(watched | dict(observations), turn)

    def write(self, codes: np.ndarray) -> Any:
        actions = super().write(codes)
        return {agent: actions[agent] for agent in actions if agent == self._env.agent_selection}


class ConvertedTurnTranslator(HostTranslator):
    """For `turn_based_aec_to_parallel`."""

    def __init__(self, task: str, whole: TellingTurns, env: Any, *, rows: bool) -> None:
        super().__init__(task, env, rows=rows)
        self._whole = whole

    def read(self, observations: Any, infos: Any) -> Observation:
        return super().read(observations, self._whole.told(infos or {}))


class RLlibTranslator(HostTranslator):
    """Agents that wait observe what they last did, as in training, and get no action."""

    def __init__(self, task: str, whole: RLlibTeam, env: Any, *, rows: bool) -> None:
        super().__init__(task, env, rows=rows)
        self._whole = whole

    def read(self, observations: Any, infos: Any) -> Observation:
        if not self._whole.agents:
            raise InputError("No episode is under way. Call policy.team(env) before env.reset.")
        latest, told = self._whole.situation()
        return super().read({**latest, **observations}, told)

    def write(self, codes: np.ndarray) -> Any:
        return self._whole.of_movers(super().write(codes))


class GymnasiumTranslator(HostTranslator):
    """One side of a team gives its actions as a dict, since the tuple would lack the rest."""

    def __init__(self, task: str, whole: GymnasiumTeam, env: Any, *, rows: bool) -> None:
        super().__init__(task, env, rows=rows)
        self._whole, self._members = whole, env.possible_agents

    def forced_actions(self, ended: frozenset[Agent]) -> Any:
        self._whole.agents = [agent for agent in self._whole.possible_agents if agent not in ended]
        return None if self._env.agents else self._whole.filled({}, self._members)

    def read(self, observations: Any, infos: Any) -> Observation:
        observations, by_agent = self._whole.named(observations, infos)
        unknown = infos is None and not _hold_masks(by_agent)
        return super().read(observations, None if unknown else by_agent)

    def write(self, codes: np.ndarray) -> Any:
        actions = super().write(codes)
        if len(self._members) == len(self._whole.possible_agents):
            return self._whole.joined(actions)
        return self._whole.filled(actions, self._members)


def _hold_masks(given: ByAgent) -> bool:
    return any(isinstance(each, Mapping) and "action_mask" in each for each in given.values())


def _are_tables(observations: ByAgent) -> bool:
    given = next(iter(observations.values()))
    table = given.get("observation") if isinstance(given, Mapping) else given
    return getattr(table, "ndim", 0) == 2
