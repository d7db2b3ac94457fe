"""A Jumanji environment as a `Game`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from ma2rl.core import spaces
from ma2rl.core.trees import by_name
from ma2rl.envs.adapters.games import Answer, Game, Result
from ma2rl.envs.adapters.reader import ByAgent
from ma2rl.envs.adapters.rendering import own_picture
from ma2rl.envs.adapters.team_actions import Agent

TEAM_SIZES = ("num_agents", "_num_vehicles")  # The second is MultiCVRP's.


class Jumanji(Game):
    """It is a team if it has `num_agents`, and an action for each.

    Jumanji does not mark what belongs to one agent, so names must tell: a field with "view" in its
    name is split among the agents, and every agent observes the whole of any other.
    """

    library = "Jumanji"

    def __init__(self, env: Any) -> None:
        self._env, self.family, spec = env, type(env.unwrapped).__name__, env.action_spec
        sizes = [(getattr(env.unwrapped, name, None),) for name in TEAM_SIZES]
        self._is_team = spec.shape[:1] in sizes
        self._agents = [f"agent_{i}" for i in range(spec.shape[0] if self._is_team else 1)]
        self._grid: tuple[int, ...] = ()
        mask = getattr(env.observation_spec, "action_mask", None)
        if hasattr(spec, "num_values"):
            options = np.asarray(spec.num_values)
            own: Any = [spaces.MultiDiscrete(each) for each in self._by_agent(options)]
            # A mask with an axis for each element, as for a square of a board, makes one choice.
            if not self._is_team and mask and options.size > 1 and mask.shape == (*options,):
                self._grid, own = mask.shape, [spaces.Discrete(math.prod(mask.shape))]
        elif mask and _has_a_flag_for_each_value(mask, spec):
            starts = self._by_agent(np.broadcast_to(spec.minimum, spec.shape))
            count = np.full(np.shape(starts[0]), mask.shape[-1])
            own = [spaces.MultiDiscrete(count, start, spec.dtype) for start in starts]
        else:
            low, high = (
                self._by_agent(np.broadcast_to(getattr(spec, name, bound), spec.shape))
                for name, bound in (("minimum", -np.inf), ("maximum", np.inf))
            )
            own = [spaces.Box(*each, dtype=spec.dtype) for each in zip(low, high, strict=True)]
        self.action_spaces = dict(zip(self._agents, own, strict=True))

    def reset(self, key: PRNGKeyArray) -> tuple[Any, Answer]:
        # Some generators do arithmetic on the key's words.
        state, timestep = self._env.reset(jax.random.key_data(key))
        return state, self.read_observations(timestep, None)

    def step(self, key: PRNGKeyArray, state: Any, actions: ByAgent) -> tuple[Any, Answer, Result]:
        state, timestep = self._env.step(state, self.joined(actions))
        rewards = jnp.broadcast_to(timestep.reward, len(self._agents))
        over = timestep.last() & (timestep.discount == 0).all()
        by_agent = dict(zip(self._agents, rewards, strict=True))
        result = Result(by_agent, over, timestep.last() & ~over, timestep.extras)
        return state, self.read_observations(timestep, None), result

    def read_observations(self, observations: Any, infos: Any) -> Answer:
        """From a timestep, or from its observation."""
        fields = by_name(getattr(observations, "observation", observations))
        mask, count = fields.pop("action_mask", None), len(self._agents)
        split = {
            name: self._by_agent(values)
            for name, values in fields.items()
            if "view" in name and np.shape(values)[:1] == (count,)
        }
        own = [fields | {name: each[i] for name, each in split.items()} for i in range(count)]
        masks = {} if mask is None else dict(zip(self._agents, self._by_agent(mask), strict=True))
        return Answer(dict(zip(self._agents, own, strict=True)), masks, {})

    def joined(self, actions: ByAgent) -> Any:
        action = jnp.stack([actions[agent] for agent in self._agents])
        if self._grid:
            action = jnp.stack(jnp.unravel_index(action[0], self._grid))
        spec = self._env.action_spec
        return action.reshape(spec.shape).astype(spec.dtype)

    def render(self, state: Any) -> Any:
        return own_picture(self._env, state)

    def encoded(self, agent: Agent, observation: Any) -> Any:
        def encoded(name: str, values: Any) -> Any:
            spec = getattr(self._env.observation_spec, name, None)
            is_category = type(spec).__name__ == "DiscreteArray" and jnp.size(values) == 1
            is_category &= name != "step_count"
            return jax.nn.one_hot(values, spec.num_values) if spec and is_category else values

        return {name: encoded(name, values) for name, values in observation.items()}

    def _by_agent(self, values: Any) -> list[Any]:
        return list(values) if self._is_team else [values]


def _has_a_flag_for_each_value(mask: Any, action: Any) -> bool:
    """Whether bounded integers are choices. MultiCVRP's maximum is one past its last node."""
    if not (hasattr(action, "maximum") and jnp.issubdtype(action.dtype, jnp.integer)):
        return False
    span = np.asarray(action.maximum, int) - np.asarray(action.minimum, int)
    fits = len(mask.shape) > 0 and mask.shape[:-1] == action.shape
    return fits and bool(np.isin(mask.shape[-1] - span, (0, 1)).all())
