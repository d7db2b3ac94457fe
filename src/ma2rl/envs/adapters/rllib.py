"""RLlib's `MultiAgentEnv`, with a `ParallelEnv`'s interface."""

from collections.abc import Mapping
from typing import Any

from ma2rl.core.errors import InputError
from ma2rl.envs.adapters.reader import ACTIVE_AGENT, ByAgent
from ma2rl.envs.adapters.team_actions import Agent

EVERYONE = "__all__"
SHARED_INFO = "__common__"


class RLlibTeam:
    """Those that get an observation act next. The others wait, on the last that they got."""

    library = "RLlib"

    def __init__(self, task: str, env: Any) -> None:
        self._task, self._env = task, env
        self.metadata = {**(env.metadata or {}), "name": type(env).__name__}
        self.close, self.render = env.close, env.render
        declared = env.possible_agents or env.agents or env.action_spaces or env._agent_ids
        self.possible_agents = sorted(declared) if isinstance(declared, set) else list(declared)
        self._movers: list[Agent] = []
        self._latest: dict[Agent, Any] = {}
        self._infos: dict[Agent, Any] = {}

    @property
    def agents(self) -> list[Agent]:
        return list(self._latest)

    def observation_space(self, agent: Agent) -> Any:
        return self._own(self._env.observation_spaces, self._env.observation_space, agent)

    def action_space(self, agent: Agent) -> Any:
        return self._own(self._env.action_spaces, self._env.action_space, agent)

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[ByAgent, ...]:
        return self.after_reset(self._env.reset(seed=seed, options=options))

    def step(self, actions: ByAgent) -> tuple[ByAgent, ...]:
        return self.after_step(self._env.step(self.of_movers(actions)))

    def of_movers(self, actions: ByAgent) -> ByAgent:
        return {agent: actions[agent] for agent in self._movers if agent in actions}

    def after_reset(self, answer: Any) -> tuple[ByAgent, ...]:
        observations, infos = self._checked("reset", answer, 2)
        self._latest, self._infos = {}, {}
        if not self.possible_agents:  # Its spaces or its first observations must tell.
            keyed = self._env.action_space if self._is_by_agent(observations) else observations
            self.possible_agents = list(keyed)
        self._hear(observations, infos, ended=set())
        return self.situation()

    def after_step(self, answer: Any) -> tuple[ByAgent, ...]:
        observations, rewards, *flags, infos = self._checked("step", answer, 5)
        known = list(dict.fromkeys([*self._latest, *observations]))
        terminated, truncated = (
            {agent: bool(each.get(agent) or each.get(EVERYONE)) for agent in known}
            for each in flags
        )
        before, ended = dict(self._latest), {a for a in known if terminated[a] or truncated[a]}
        self._hear(observations, infos, ended)
        seen, told = self.situation()
        paid = dict.fromkeys(before, 0.0) | {a: x for a, x in rewards.items() if a != EVERYONE}
        last = {agent: self._infos.get(agent, {}) for agent in ended}
        return {**before, **observations, **seen}, paid, terminated, truncated, {**last, **told}

    def situation(self) -> tuple[ByAgent, ByAgent]:
        """Each agent's latest observation and info."""
        turns = {a: {} if a in self._movers else {ACTIVE_AGENT: None} for a in self._latest}
        return dict(self._latest), {a: {**self._infos.get(a, {}), **turns[a]} for a in turns}

    def _hear(self, observations: ByAgent, infos: ByAgent, ended: set[Agent]) -> None:
        self._latest = {a: x for a, x in {**self._latest, **observations}.items() if a not in ended}
        self._movers = [agent for agent in observations if agent not in ended]
        shared = infos.get(SHARED_INFO) or {}
        self._infos = {a: {**shared, **(infos.get(a) or {})} for a in (*self._latest, *ended)}

    def _own(self, by_agent: Any, whole: Any, agent: Agent) -> Any:
        if by_agent:
            return by_agent[agent]
        keyed = isinstance(whole, Mapping) and self._is_by_agent(self.possible_agents)
        return whole[agent] if keyed else whole

    def _is_by_agent(self, agents: Any) -> bool:
        """Whether its one action space is a `Dict` of the agents', and not one agent's."""
        space = self._env.action_space
        return isinstance(space, Mapping) and set(agents) <= set(space.keys())

    def _checked(self, method: str, answer: Any, count: int) -> Any:
        whole = isinstance(answer, tuple) and len(answer) == count
        if not (whole and all(isinstance(part, Mapping) for part in answer)):
            raise InputError(f"In {self._task}, {method}() must return {count} dicts by agent.")
        return answer
