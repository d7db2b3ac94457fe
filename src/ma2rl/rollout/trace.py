"""Evaluation's episodes, one at a time and kept whole, for looking at what a team did."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from ma2rl import runtime
from ma2rl.envs import Env
from ma2rl.errors import InputError
from ma2rl.models import Output
from ma2rl.rollout.acting import Player
from ma2rl.rollout.evaluate import Step, episode_keys, play_step, start_episode
from ma2rl.trees import take
from ma2rl.types import Geometry, Layout, Observation, Outcome

# Steps × agents × rows of one episode, which bounds the memory taken.
MAX_TRACED_ROWS = 1_000_000


@dataclass(frozen=True)
class Trace:
    """One episode in NumPy arrays. Every leaf starts with the axis `time`."""

    layout: Layout
    observation: Observation
    """One longer than the rest: it ends with the final state."""
    actions: Int[np.ndarray, "time agent"]
    output: Output | None
    outcome: Outcome

    @property
    def exists(self) -> Bool[np.ndarray, "time agent row"]:
        """A row of zeros is an entity that is dead, or whose state the simulator does not give."""
        observation = self.observation
        known = observation.entities.any(-1) | observation.visible
        return np.asarray(known & observation.present & observation.alive[..., None])

    def places(self, rows: Any) -> Float[np.ndarray, "time agent row 2"]:
        """Where rows of the first steps lie: in the world if the layout tells, else as offsets."""
        geometry = geometry_of(self.layout)
        places = np.asarray(rows[..., self.layout.columns(geometry.offset)] / geometry.offset_scale)
        if geometry.position is None:
            return places
        own = self.observation.entities[: len(rows), :, :1, self.layout.columns(geometry.position)]
        return np.asarray(places + own / geometry.position_scale)


def geometry_of(layout: Layout) -> Geometry:
    if layout.geometry is None:
        raise InputError(
            f"The {layout.family} tasks do not say which columns hold positions, "
            "so there is nowhere to place their entities. See docs/replay.md."
        )
    return layout.geometry


class Tracer:
    """Plays the episodes that `Evaluator` plays under the same seed."""

    def __init__(self, env: Env[Any]) -> None:
        self._env = env
        self._start = runtime.jit(
            lambda player, key: start_episode(env, player, runtime.as_key(key))
        )
        self._step = runtime.jit(functools.partial(play_step, env))

    def __call__(self, player: Player, episodes: int, seed: int) -> Iterator[Trace]:
        player = jax.device_put(player)
        for key in episode_keys(seed, episodes):
            yield self._trace(player, key)

    def _trace(self, player: Player, key: np.ndarray) -> Trace:
        steps: list[Step] = []
        self._check_room(2)
        episode = self._start(player, key)
        while len(steps) < 2 or not steps[-2].outcome.done:  # One more, for the final state.
            self._check_room(len(steps) + 1)
            episode, step = self._step(player, episode)
            steps.append(jax.device_get(step))
        whole = jax.tree.map(lambda *leaves: np.stack(leaves), *steps)
        played = take(whole, slice(-1))
        layout = self._env.layout
        return Trace(layout, whole.observation, played.actions, played.output, played.outcome)

    def _check_room(self, steps: int) -> None:
        agents, rows, _ = self._env.size
        if steps * agents * rows > MAX_TRACED_ROWS:
            raise InputError(
                f"{steps:,} steps of {agents:,} agents with {rows:,} rows each are more than the "
                f"{MAX_TRACED_ROWS:,} rows that can be kept of one episode. Try a smaller task."
            )
