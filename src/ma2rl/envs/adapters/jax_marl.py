"""A JaxMARL environment as a `Game`."""

import inspect
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray

from ma2rl.core import spaces
from ma2rl.core.errors import InputError
from ma2rl.core.trees import take
from ma2rl.core.user_code import kinds_of
from ma2rl.envs.adapters.games import Answer, Game, Result
from ma2rl.envs.adapters.jax_marl_masks import BASE_MODULE, MaskReader
from ma2rl.envs.adapters.reader import ByAgent
from ma2rl.envs.adapters.rendering import own_picture
from ma2rl.envs.adapters.team_actions import Agent

SHAPING = "shaped_reward"


class JaxMarl(Game):
    """JaxMARL does not tell a time limit from an end, so every episode terminates."""

    library = "JaxMARL"

    def __init__(self, env: Any) -> None:
        self._env, inner = env, env
        while not hasattr(type(inner), "step_env"):  # Wrappers keep what they wrap in `_env`.
            inner = inner._env
        self.family = type(inner).__name__
        # JaxMARL's own `step` adds only a reset at every step, which we would throw away.
        is_plain = inner is env and not _has_own_step(env)
        self._step = env.step_env if is_plain else env.step
        # SMAX reports no win. Its last state tells, unless a reset has replaced that.
        self._is_battle = is_plain and "jaxmarl.EnemySMAX" in kinds_of(env)
        self._masks = MaskReader(self.family, env)
        self.action_spaces = {agent: _action_space(env.action_space(agent)) for agent in env.agents}

    def reset(self, key: PRNGKeyArray) -> tuple[Any, Answer]:
        observations, state = self._env.reset(key)
        return state, self.answer(observations, state, dict.fromkeys(self.action_spaces, False))

    def step(self, key: PRNGKeyArray, state: Any, actions: ByAgent) -> tuple[Any, Answer, Result]:
        in_order = {agent: actions[agent] for agent in self.action_spaces}
        observations, state, rewards, dones, info = self._step(key, state, in_order)
        if self._is_battle:
            info = {"won": _battle_won(self._env, state), **info}
        shaping = None
        if isinstance(info, Mapping) and SHAPING in info:
            shaping = self._by_agent("shaped rewards", info[SHAPING])
            info = {name: value for name, value in info.items() if name != SHAPING}
        over, paid = jnp.asarray(dones["__all__"], bool), self._by_agent("rewards", rewards)
        result = Result(paid, over, jnp.array(False), info, shaping)
        return state, self.answer(observations, state, dones), result

    def read_observations(self, observations: Any, infos: Any) -> Answer:
        infos = [(agent, (infos or {}).get(agent)) for agent in self.action_spaces]
        given = {a: info.get("action_mask") for a, info in infos if isinstance(info, Mapping)}
        masks = {agent: mask for agent, mask in given.items() if mask is not None}
        return Answer(self._by_agent("observations", observations), masks, {})

    def joined(self, actions: ByAgent) -> Any:
        return actions

    def render(self, state: Any) -> Any:
        return own_picture(self._env, state)

    def encoded(self, agent: Agent, observation: Any) -> Any:
        try:
            space = self._env.observation_space(agent)
        except (LookupError, TypeError):  # Some declare none by agent.
            return observation
        return _encoded(space, observation)

    def answer(self, observations: Any, state: Any, dones: ByAgent) -> Answer:
        agents = self.action_spaces
        return Answer(
            self._by_agent("observations", observations),
            self._masks(state),
            {agent: jnp.asarray(dones.get(agent, False), bool).reshape(()) for agent in agents},
            observations.get("world_state") if isinstance(observations, Mapping) else None,
        )

    def _by_agent(self, what: str, values: Any) -> dict[Agent, Any]:
        """From a dict by agent or, as in STORM, from a tuple or from arrays with an agent axis."""
        agents = list(self.action_spaces)
        if isinstance(values, Mapping) and all(agent in values for agent in agents):
            return {agent: values[agent] for agent in agents}
        if self.family == "InTheGrid" and isinstance(values, Mapping):  # Its agent axis is last.
            values = {**values, "inventory": values["inventory"].T}
        if isinstance(values, tuple | list) and len(values) == len(agents):
            return dict(zip(agents, values, strict=True))
        if {jnp.shape(each)[:1] for each in jax.tree.leaves(values)} == {(len(agents),)}:
            return {agent: take(values, index) for index, agent in enumerate(agents)}
        raise InputError(f"{self.family} must give its {what} as a dict by agent.")


def _has_own_step(env: Any) -> bool:
    """By identity, since a decorated method takes on the name of the one that it calls."""
    base = next((kind for kind in type(env).__mro__ if kind.__module__ == BASE_MODULE), None)
    return base is None or inspect.getattr_static(env, "step") is not vars(base)["step"]


def _battle_won(env: Any, state: Any) -> Bool[Array, ""]:
    """By SMAX's own rule, in which it is a draw if both sides fall."""
    alive = state.state.unit_alive
    won: Array = alive[: env.num_allies].any() & ~alive[env.num_allies :].any()
    return won


def _action_space(space: Any) -> Any:
    match type(space).__name__:
        case "MultiDiscrete":
            return spaces.MultiDiscrete(np.asarray(space.num_categories), dtype="int32")
        case "Box":
            return spaces.Box(space.low, space.high, space.shape, np.dtype(space.dtype))
        case "Dict" | "Tuple":
            return jax.tree.map(_action_space, space.spaces)
    return space


def _encoded(space: Any, observation: Any) -> Any:
    match type(space).__name__:
        case "Discrete" if jnp.size(observation) == 1:
            return jax.nn.one_hot(observation, space.n)
        case "Dict":
            return {key: _encoded(space.spaces.get(key), x) for key, x in observation.items()}
        case "Tuple":
            return tuple(map(_encoded, space.spaces, observation))
    return observation
