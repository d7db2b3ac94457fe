"""Reading an environment whose observations are in any of Gymnasium's spaces."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ma2rl.core.errors import InputError
from ma2rl.core.trees import assembled
from ma2rl.core.types import Observation
from ma2rl.envs.adapters.flat_view import MAX_NUMBERS, FlatView
from ma2rl.envs.adapters.reader import NO_OBSERVATION, ByAgent, Reader, Shapes, family_of
from ma2rl.envs.adapters.team_actions import Agent, named
from ma2rl.envs.host import Breach


class FlatReader(Reader):
    """An agent's slot is its place in `possible_agents`, so that its flag means one agent."""

    def __init__(self, task: str, env: Any, first: ByAgent, *, with_state: bool) -> None:
        super().__init__(task, env)
        from gymnasium.spaces import flatten

        self._env, self._with_state = env, with_state
        self._flatten: Any = flatten
        self._spaces = {agent: _observed_space(task, env, agent, first) for agent in self.roster}
        parts = {agent: tuple(_parts(space)) for agent, space in self._spaces.items()}
        state_size = _state_size(env) if with_state else 0
        self.view = FlatView(task, family_of(env), parts, self.team_actions, state_size)
        self.shapes = Shapes(self.view.layout, self.view.size)
        self._state = np.zeros(self.view.layout.state_size, np.float32)
        self._options = self.view.layout.own_options

    @property
    def observed_shapes(self) -> tuple[tuple[int, ...], ...]:
        spans = self.view.columns.values()
        lengths = ((span.stop - span.start,) for span in spans)
        shapes = zip(self._spaces.values(), lengths, strict=True)
        return tuple(dict.fromkeys(space.shape or length for space, length in shapes))

    def begin_episode(self) -> None:
        self.slots = {agent: slot for slot, agent in enumerate(self.roster)}

    def read(self, agents: Sequence[Agent], observations: ByAgent, infos: ByAgent) -> Observation:
        rows, team = self.view.blank_rows.copy(), len(self.roster)
        legal, alive = np.zeros((team, self._options), bool), np.zeros(team, bool)
        for agent in agents:
            slot, given = self.slots[agent], observations.get(agent)
            alive[slot], legal[slot] = True, self.legal(agent, given, infos.get(agent))
            self._fill(agent, given, rows[slot, 0, self.view.columns[agent]])
        state = self._global_state(rows) if self._with_state and len(self._state) else None
        return assembled(
            Observation,
            entities=rows,
            visible=alive[:, None],
            present=np.ones((team, 1), bool),
            target_rows=np.zeros((team, 0), np.int32),
            action_mask=legal,
            alive=alive,
            state=state,
        )

    def _fill(self, agent: Agent, given: Any, cells: np.ndarray) -> None:
        if given is None:
            self.note(agent, *NO_OBSERVATION)
            return
        try:
            cells[:] = self._flatten(self._spaces[agent], given).reshape(cells.shape)
        except (LookupError, TypeError, ValueError) as error:
            problem = f"its observation does not fit its space ({type(error).__name__}: {error})."
            self.note(agent, problem, "keep every observation to observation_space(agent).")

    def _global_state(self, rows: np.ndarray) -> np.ndarray:
        if not self.view.has_state:
            spans = enumerate(self.view.columns.values())
            return np.concatenate([rows[slot, 0, span] for slot, span in spans])
        # Few environments expect to be asked once they have ended. The step before then serves.
        with contextlib.suppress(*() if self._env.agents else (Exception,)):
            if (state := _state(self._env)).shape == self._state.shape:
                self._state = state
            elif self._env.agents:
                problem = f"state() has {len(state)} numbers, and had {len(self._state)} at first."
                self.breaches.append(Breach(None, problem, "keep state() to one shape."))
        return self._state


def _observed_space(task: str, env: Any, agent: Agent, first: ByAgent) -> Any:
    """Without the action mask."""
    from gymnasium import spaces

    try:
        with warnings.catch_warnings(action="ignore"):  # PettingZoo's, for a missing space
            space = env.observation_space(agent)
    except (AttributeError, LookupError, NotImplementedError, TypeError):
        space = None
    if space is None:
        space = _space_like(first.get(agent, next(iter(first.values()), None)))
    if isinstance(space, spaces.Dict):
        space = spaces.Dict([(key, each) for key, each in space.items() if key != "action_mask"])
    with contextlib.suppress(NotImplementedError, ValueError):
        spaces.flatdim(space)
        return space
    raise InputError(
        f"In {task}, {named(agent)} observes {space}, which Gymnasium cannot flatten to a fixed "
        "length. Keep to Box, Discrete, MultiDiscrete and MultiBinary, in any Dict or Tuple: a "
        "wrapper such as Gymnasium's FilterObservation can drop the rest."
    )


def _space_like(observation: Any) -> Any:
    from gymnasium import spaces

    if isinstance(observation, Mapping):
        return spaces.Dict({key: _space_like(each) for key, each in observation.items()})
    if isinstance(observation, tuple):
        return spaces.Tuple(map(_space_like, observation))
    return spaces.Box(-np.inf, np.inf, np.shape(observation))


def _parts(space: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, int]]:
    from gymnasium import spaces

    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, each in space.items() if isinstance(space, Mapping) else enumerate(space):
            yield from _parts(each, (*path, str(key)))
    else:
        yield ".".join(path), spaces.flatdim(space)


def _state_size(env: Any) -> int:
    """0 if it has no state that can be read."""
    declared = getattr(getattr(env, "state_space", None), "shape", None) or ()
    if math.prod(declared) > MAX_NUMBERS:  # Asking would draw a screen.
        return 0
    try:
        return len(_state(env))
    except (AttributeError, NotImplementedError, TypeError, ValueError):
        return 0


def _state(env: Any) -> np.ndarray:
    state = env.state()
    if isinstance(state, np.ndarray):
        return state.astype(np.float32).ravel()
    if state is None:
        raise NotImplementedError
    from gymnasium.spaces import flatten

    space = getattr(env, "state_space", None) or _space_like(state)
    return np.asarray(flatten(space, state), np.float32)
