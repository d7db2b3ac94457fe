"""A user's JAX environment: checked without running it, and made safe to scan and to save."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from ma2rl.backend.keys import as_key
from ma2rl.backend.zeros import is_always_zero
from ma2rl.core.bots import BotFunction
from ma2rl.core.errors import InputError
from ma2rl.core.players import Player
from ma2rl.core.spaces import code_length, decode
from ma2rl.core.types import Layout, Observation, Outcome, Size
from ma2rl.core.user_code import blaming
from ma2rl.envs.adapters.flat_view import check_images
from ma2rl.envs.base import Adaptation, Env, check_table_size
from ma2rl.envs.checker.layout import checked_layout
from ma2rl.envs.records import Record, observation_dtype, outcome_dtype


class CheckedEnv(Env[Any]):
    """Its state is plain arrays of fixed types, where the user's may hold keys or scalars."""

    def __init__(self, task: str, env: Env[Any], adaptation: Adaptation = Env.adaptation) -> None:
        self._task, self._env, self.has_wins = task, env, bool(env.has_wins)
        self.adaptation = adaptation
        with blaming(task, "to give its layout and size", InputError):
            self.layout = checked_layout(task, env.layout)
            self.size = Size(*map(int, env.size))
        check_images(task, self.layout.images, check_table_size(task, self.size).agents)
        if self.size.targets and not self.layout.targeted:
            raise InputError(f"{task} has {self.size.targets} targets. Set targeted in its layout.")

        key = jax.eval_shape(as_key, jax.ShapeDtypeStruct((2,), "uint32"))
        actions = jax.eval_shape(lambda: any_actions(self.layout, self.size))
        with blaming(task, "as JAX traced it", InputError):
            first = jax.eval_shape(env.reset, key)
            later, outcome = jax.eval_shape(env.step, key, first, actions)
            self.rewards_by_agent = np.ndim(getattr(outcome, "reward", 0)) > 0
            self.gives_credit = getattr(outcome, "credit", None) is not None
            if getattr(jax.eval_shape(env.observe, key, first), "ids", None) is not None:
                self.layout = dataclasses.replace(self.layout, row_order="ids")
            if (before := _outline(first)) != (after := _outline(later)):
                raise InputError(
                    f"In {task}, step must keep the state's structure and shapes. "
                    f"reset gives {before}, and step gives {after}."
                )
            # A Python 0 from reset may well be a float after a step.
            self._dtypes = jax.tree.map(
                lambda a, b: a.dtype if _is_key(a.dtype) else jnp.promote_types(a.dtype, b.dtype),
                first,
                later,
            )
            state = jax.eval_shape(self.reset, key)
            jax.eval_shape(self.observe, key, state)
            # `won` is a required field, so a task without wins gives a constant False.
            never_wins = is_always_zero(lambda *step: self.step(*step)[1].won, key, state, actions)
            self.has_wins |= not never_wins
            jax.eval_shape(self.enemy_targets, state)

    def reset(self, key: PRNGKeyArray) -> Any:
        return self._plain(self._env.reset(key))

    def observe(self, key: PRNGKeyArray, state: Any) -> Observation:
        return self.conformed(self._env.observe(key, self._original(state)))

    def conformed(self, observation: Any) -> Observation:
        if isinstance(observation, Observation) and np.shape(observation.action_mask)[-1:] == (0,):
            legal = jnp.ones((self.size.agents, self.layout.own_options + self.size.targets), bool)
            observation = dataclasses.replace(observation, action_mask=legal)
        if self.layout.row_order == "ids":
            self._check_ids(getattr(observation, "ids", None))
        seen = self._conformed(Observation, observation, observation_dtype(self.layout, self.size))
        # An agent that has left is still one of the team, over which a mean is taken.
        present, images = seen.present.at[:, 0].set(True), self._images(observation.images)
        return dataclasses.replace(seen, present=present, images=images)

    def step(self, key: PRNGKeyArray, state: Any, actions: Any) -> tuple[Any, Outcome]:
        later, outcome = self._env.step(key, self._original(state), actions)
        later, fields = self._plain(later), outcome_dtype(self.size, by_agent=self.rewards_by_agent)
        conformed = self._conformed(Outcome, outcome, fields)
        credit = None if outcome.credit is None else jnp.asarray(outcome.credit, jnp.float32)
        if credit is not None and credit.shape != (self.size.agents,):
            raise InputError(f"In {self._task}, credit needs one number for each agent.")
        if credit is not None:  # As below, an entry for an agent that has gone need mean nothing.
            credit = jnp.where(self.observe(key, state).alive, credit, 0)
        if self.rewards_by_agent and not self.adaptation.library:
            # An array has an entry even for an agent that has gone, which need mean nothing.
            there = self.observe(key, state).alive | self.observe(key, later).alive
            conformed = dataclasses.replace(conformed, reward=jnp.where(there, conformed.reward, 0))
        info = {str(name): jnp.asarray(x, jnp.float32).mean() for name, x in outcome.info.items()}
        if (shaping := outcome.shaping) is not None:
            shaping = jnp.broadcast_to(jnp.asarray(shaping, jnp.float32), conformed.reward.shape)
        return later, dataclasses.replace(conformed, info=info, shaping=shaping, credit=credit)

    def enemy_targets(self, state: Any) -> Any:
        if (given := self._env.enemy_targets(self._original(state))) is None:
            return None
        if (agents := jnp.asarray(given, jnp.int32)).shape != (self.size.targets,):
            raise InputError(
                f"In {self._task}, enemy_targets has shape {list(agents.shape)}, where "
                f"[{self.size.targets}] is expected: for each target an agent, or -1."
            )
        return agents

    def render(self, state: Any) -> Any:
        with blaming(self._task, "in render()"):
            return self._env.render(self._original(state))

    def ask(self, function: BotFunction, state: Any, seen: Observation) -> np.ndarray | None:
        return self._env.ask(function, state, seen)

    def against(self, opponent: Player) -> Env[Any]:
        checked = copy.copy(self)
        checked._env = self._env.against(opponent)
        return checked

    def _check_ids(self, ids: Any) -> None:
        if ids is None or not jnp.issubdtype(jnp.asarray(ids).dtype, jnp.integer):
            raise InputError(f"In {self._task}, Observation.ids must be given, as integers.")

    def _images(self, given: Mapping[str, Any]) -> dict[str, Array]:
        """As they are kept. Another library's are so already."""
        images, shapes = {}, {name: np.shape(each) for name, each in given.items()}
        for image in self.layout.images:
            whole, kept = ((self.size.agents, *each) for each in (image.shape, image.kept_shape))
            if shapes.pop(image.name, None) != (kept if self.adaptation.library else whole):
                raise InputError(
                    f"In {self._task}, images needs {image.name} of shape {list(whole)}."
                )
            pixels = jnp.asarray(given[image.name])
            if image.dtype == "uint8" and jnp.issubdtype(pixels.dtype, jnp.floating):
                raise InputError(f"In {self._task}, the image {image} is given as floats.")
            images[image.name] = pixels if self.adaptation.library else image.kept(pixels)
        if shapes:
            raise InputError(f"In {self._task}, the layout's images do not list {min(shapes)}.")
        return images

    def _plain(self, state: Any) -> Any:
        def plain(leaf: Any, dtype: Any) -> Array:
            return jax.random.key_data(leaf) if _is_key(dtype) else jnp.asarray(leaf, dtype)

        return jax.tree.map(plain, state, self._dtypes)

    def _original(self, state: Any) -> Any:
        def original(leaf: Array, dtype: Any) -> Array:
            return jax.random.wrap_key_data(leaf, dtype=dtype) if _is_key(dtype) else leaf

        return jax.tree.map(original, state, self._dtypes)

    def _conformed(self, kind: type[Record], given: Any, fields: np.dtype) -> Record:
        if not isinstance(given, kind):
            raise InputError(
                f"{self._task} gives a {type(given).__name__} in place of a ma2rl.{kind.__name__}."
            )
        arrays: dict[str, Any] = {}
        for name in (name for name in fields.names or () if name != "images"):
            arrays[name] = jnp.asarray(getattr(given, name), fields[name].base)
            if arrays[name].shape != fields[name].shape:
                raise InputError(
                    f"In {self._task}, {kind.__name__}.{name} has shape "
                    f"{list(arrays[name].shape)}, where {list(fields[name].shape)} is expected "
                    "from its layout and size."
                )
        return kind(**arrays)


def any_actions(layout: Layout, size: Size) -> Any:
    """A team's actions, for their shapes and types."""
    if (space := layout.action_space) is None:
        return jnp.zeros(size.agents, jnp.int32)
    return decode(space, jnp.zeros((size.agents, code_length(space))))


def _is_key(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jax.dtypes.prng_key))


def _outline(state: Any) -> Any:
    return jax.tree.structure(state), [leaf.shape for leaf in jax.tree.leaves(state)]
