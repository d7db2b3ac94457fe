"""Holding a user's environment to the contract, and saying plainly how it failed."""

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ma2rl.core.errors import InputError, unknown
from ma2rl.core.spaces import Space, can_act
from ma2rl.core.types import Geometry, Layout, Observation, Outcome
from ma2rl.core.user_code import blaming
from ma2rl.envs.host import Breach, HostEnv, Simulator
from ma2rl.envs.workers.global_random import OwnGlobalRandom

FINITE_REWARD = "give each agent that acted a finite number as its reward."

Pulse = Callable[[], None]
"""Called whenever a simulator has answered, to show that it has not stalled."""


def describe_breach(breach: Breach, step: int) -> str:
    where = f"step {step}" if step else "step 0 (reset)"
    who = f", {breach.agent}" if breach.agent else ""
    return f"At {where}{who}: {breach.problem}\n  Fix: {breach.fix}"


class Inspected:
    """A copy of a simulator whose every answer is checked.

    A breach is an error, unless `on_breach` is there to take it with its step.
    """

    def __init__(
        self, env: HostEnv, pulse: Pulse, on_breach: Callable[[Breach, int], None] | None = None
    ) -> None:
        self._env, self._pulse, self._on_breach = env, pulse, on_breach
        self.space, self.steps, self._random = env.layout.action_space, 0, OwnGlobalRandom()
        with blaming(env.task, "as it started"):
            self._simulator: Simulator = env.start()
        pulse()

    def reset(self, seed: int) -> Observation:
        self.steps = 0
        with blaming(self._env.task, f"in reset(seed={seed})"), self._random.resetting(seed):
            observation = self._simulator.reset(seed)
        self._pulse()
        self._report(self._simulator.take_breaches())
        self.inspect(observation, None)
        return observation

    def step(self, actions: np.ndarray) -> tuple[Observation, Outcome]:
        answer = self.step_unread(actions)
        self.inspect(*answer)
        return answer

    def step_unread(self, actions: np.ndarray) -> tuple[Observation, Outcome]:
        """The caller must `inspect` the answer, unless it is `plainly_sound`."""
        self.steps += 1
        with blaming(self._env.task, f"in step {self.steps} of an episode"), self._random:
            answer = self._simulator.step(actions)
        self._pulse()
        self._report(self._simulator.take_breaches())
        return answer

    def face(self, weights: Sequence[np.ndarray]) -> None:
        self._simulator.face(weights)

    def close(self) -> None:
        # A simulator that has failed often fails to close too, and the first error says more.
        with contextlib.suppress(Exception):
            self._simulator.close()

    def inspect(self, observation: Observation, outcome: Outcome | None) -> None:
        self._report(self._bad_values(observation, outcome))

    def _report(self, breaches: Iterable[Breach]) -> None:
        for breach in breaches:
            if self._on_breach is None:
                raise InputError(
                    f"{self._env.task} breaks the environment contract. "
                    + describe_breach(breach, self.steps)
                )
            self._on_breach(breach, self.steps)

    def _bad_values(self, seen: Any, outcome: Outcome | None) -> Iterator[Breach]:
        name = self._simulator.agent_name
        if outcome is not None and not np.isfinite(reward := outcome.reward.sum()):
            yield Breach(None, f"the reward is {_spelt(reward)}.", FINITE_REWARD)
        if not np.isfinite(seen.entities).all():
            broken = ~np.isfinite(seen.entities) & (seen.present & seen.alive[:, None])[..., None]
            for agent, row, column in np.argwhere(broken)[:1]:
                yield Breach(
                    name(agent),
                    f"entities holds {_spelt(seen.entities[agent, row, column])} in row {row}, "
                    f"column {column}.",
                    "keep every value finite. A hidden row whose values are unknown is zeros.",
                )
        elif seen.state is not None and not np.isfinite(seen.state).all():
            broken = seen.state[~np.isfinite(seen.state)]
            yield Breach(None, f"the global state holds {_spelt(broken[0])}.", "keep it finite.")
        if outcome is not None and (outcome.terminated or outcome.truncated):
            return
        flags = (seen.alive, seen.visible[:, 0], can_act(self.space, seen.action_mask))
        for agent, (alive, sees_itself, able) in enumerate(zip(*flags, strict=True)):
            if alive and not sees_itself:
                fix = "row 0 is the agent, so keep visible[0] true."
                yield Breach(name(agent), "row 0 is not visible.", fix)
            if alive and not able:
                fix = "always allow a living agent one action, such as waiting."
                yield Breach(name(agent), "action_mask leaves no legal action.", fix)


def plainly_sound(space: Space | None, seen: Observation, outcome: Outcome) -> bool:
    """True only if `Inspected.inspect` would find nothing in any of many copies' answers."""
    numbers = (outcome.reward, seen.entities, 0 if seen.state is None else seen.state)
    able = seen.visible[..., 0] & can_act(space, seen.action_mask)
    acting = seen.alive & ~outcome.done[:, None]
    return all(np.isfinite(each).all() for each in numbers) and not (acting & ~able).any()


def _spelt(value: Any) -> str:
    return "NaN" if np.isnan(value) else "infinity"


def checked_layout(task: str, layout: Layout) -> Layout:
    """A user's layout, with tuples throughout as a policy file gives them back."""

    def names(field: str, values: Any) -> tuple[str, ...]:
        listed = isinstance(values, list | tuple) and all(isinstance(v, str) for v in values)
        if not listed or len(set(values)) != len(values):
            raise InputError(f"In {task}, {field} must list distinct names, not {values!r}.")
        return tuple(values)

    features = names("features", layout.features)
    if layout.action_space is not None and (layout.own_actions or layout.targeted):
        raise InputError(
            f"In {task}, the action space is {layout.action_space}. Named and targeted actions are "
            "one choice from 0 up: a PettingZoo task's Discrete(A), or a Layout without a space."
        )

    def columns(field: str, values: Any) -> Any:
        for name in names(field, values):
            if name not in features:
                raise InputError(f"In {task}'s {field}: {unknown('feature', name, features)}")
        if field in ("geometry.offset", "geometry.position") and len(values) != 2:
            raise InputError(f"In {task}, {field} must name two features, not {values!r}.")
        return tuple(values)

    def scale(field: str, value: Any) -> float:
        if not (isinstance(value, numbers.Real) and 0 < float(value) < math.inf):
            raise InputError(f"In {task}, {field} must be a positive number, not {value!r}.")
        return float(value)

    if (geometry := layout.geometry) is not None:
        if not isinstance(geometry, Geometry):
            raise InputError(f"In {task}, geometry must name the offset columns, not {geometry!r}.")
        position, distance = geometry.position, geometry.distance
        geometry = Geometry(
            columns("geometry.offset", geometry.offset),
            scale("geometry.offset_scale", geometry.offset_scale),
            None if position is None else columns("geometry.position", position),
            scale("geometry.position_scale", geometry.position_scale),
            None if distance is None else columns("geometry.distance", [distance])[0],
        )
        names("geometry", [*geometry.offset, *(position or ()), *filter(None, [distance])])
    return dataclasses.replace(
        layout,
        features=features,
        own_actions=names("own_actions", layout.own_actions),
        targeted=bool(layout.targeted),
        counted=columns("counted", layout.counted),
        geometry=geometry,
    )
