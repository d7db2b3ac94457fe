"""A JaxMARL environment's action masks, through any wrappers.

A wrapper passes a call for masks on to what it wraps, and does not unwrap the state for it.
"""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ma2rl.core.errors import InputError
from ma2rl.envs.adapters.reader import ByAgent

MASK_METHODS = ("get_avail_actions", "get_legal_moves")
BASE_MODULE = "jaxmarl.environments.multi_agent_env"


class MaskReader:
    def __init__(self, family: str, env: Any) -> None:
        self._family, self._agents, self._layers = family, list(env.agents), [env]
        while (inner := getattr(self._layers[-1], "__dict__", {}).get("_env")) is not None:
            self._layers.append(inner)
        # By depth, since a wrapper's own method comes before any that it wraps.
        found = [(self._depth(name), name) for name in MASK_METHODS if hasattr(env, name)]
        self._methods = sorted(found)
        self._outlines: dict[int, Any] = {}

    def __call__(self, state: Any) -> ByAgent:
        """Empty if it has none."""
        for depth, name in self._methods:
            with contextlib.suppress(NotImplementedError):  # How JaxMARL says that it has none.
                return self._by_agent(name, self._ask(depth, name, state))
        return {}

    def _depth(self, name: str) -> int:
        """Of the outermost layer that defines the method."""
        defined = (inspect.getattr_static(layer, name, None) for layer in self._layers)
        return next((depth for depth, method in enumerate(defined) if method), 0)

    def _ask(self, depth: int, name: str, state: Any) -> Any:
        method = getattr(self._layers[depth], name)
        if getattr(method, "__module__", None) == BASE_MODULE:
            raise NotImplementedError  # As it would, and its state need not be found.
        # A wrapper's method may want its own state or, as JaxMARL's baselines give, an inner one.
        errors = []
        for level in range(len(self._layers)):
            state = self._state_of(level, state) if level else state
            if level >= depth:
                try:
                    return method(state)
                except AttributeError as error:
                    errors.append(error)
                if hasattr(type(self._layers[level]), "step_env"):
                    break
        raise errors[0]

    def _state_of(self, level: int, outer: Any) -> Any:
        """A layer's state, within that of its wrapper."""
        if level not in self._outlines:
            first = jax.eval_shape(lambda: self._layers[level].reset(jax.random.key(0))[1])
            self._outlines[level] = _outline(first)

        def matches(part: Any) -> bool:
            return bool(_outline(part) == self._outlines[level])

        if matches(outer):
            return outer
        if hasattr(outer, "env_state"):  # JaxMARL's own name for it.
            return outer.env_state
        found = list(filter(matches, jax.tree.leaves(outer, is_leaf=matches)))
        if len(found) > 1:
            wrapper = type(self._layers[level - 1]).__name__
            raise InputError(
                f"The state of {wrapper} holds {len(found)} that could be {self._family}'s, which "
                "its action masks need. Keep the current one in a field named env_state."
            )
        return found[0] if found else outer  # It may have extended the state's class.

    def _by_agent(self, name: str, masks: Any) -> ByAgent:
        agents = self._agents
        if masks is None:
            return {}
        if isinstance(masks, Mapping):
            if not masks or any(agent in masks for agent in agents):
                return {agent: masks[agent] for agent in agents if agent in masks}
        elif len(masks) == len(agents):
            return dict(zip(agents, masks, strict=True))
        raise InputError(f"In {self._family}, {name} must give its masks as a dict by agent.")


def _outline(state: Any) -> Any:
    return type(state), [np.shape(leaf) for leaf in jax.tree.leaves(state)]
