"""What each library's `reset` and `step` say of the episode that is being played."""

import abc
import collections
import hashlib
import itertools
import weakref
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ma2rl.core.user_code import kinds_of
from ma2rl.envs.adapters.gymnasium_team import GymnasiumTeam
from ma2rl.envs.adapters.jax_marl import JaxMarl
from ma2rl.envs.adapters.rllib import RLlibTeam
from ma2rl.envs.adapters.team_actions import Agent
from ma2rl.envs.adapters.wrapper import layers

STATES_KEPT = 4096
EVENTS_KEPT = 64


class Event(NamedTuple):
    """One call, and what it left the agents to act on."""

    method: str = ""
    episode: int = 0
    observations: Any = None
    infos: Any = None
    ended: frozenset[Agent] = frozenset()
    """Of a Gymnasium team, whose tuples keep a place for them."""


class Inbox(collections.deque[Event]):
    """What one team has not read yet. It is known by identity, to be held in a weak set."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__


class Events(abc.ABC):
    """An environment has one, which tells all the teams that play it."""

    methods: tuple[str, ...] = ("reset", "step")
    is_pure = False
    """Whether states are values, so that not every call need belong to the game being played."""

    def __init__(self) -> None:
        self.latest, self.has_heard_reset = Event(), False
        self._inboxes: weakref.WeakSet[Inbox] = weakref.WeakSet()
        self._episodes = itertools.count(1)

    def subscribe(self) -> Inbox:
        self._inboxes.add(inbox := Inbox(maxlen=EVENTS_KEPT))
        return inbox

    @abc.abstractmethod
    def __call__(self, method: str, arguments: Any, keywords: Any, answer: Any) -> None: ...

    def unheard_reset(self) -> Event:
        self.latest = Event(episode=self._episode(new=True))
        return self.latest

    def _post(self, event: Event) -> None:
        self.latest = event
        self.has_heard_reset |= event.method == "reset"
        for inbox in self._inboxes:
            inbox.append(event)

    def _episode(self, *, new: bool) -> int:
        return next(self._episodes) if new else self.latest.episode


class TurnEvents(Events):
    def __call__(self, method: str, arguments: Any, keywords: Any, answer: Any) -> None:
        self._post(Event(method, self._episode(new=method == "reset")))


class ParallelEvents(Events):
    def __init__(self, env: Any) -> None:
        super().__init__()
        self._env = env

    def __call__(self, method: str, arguments: Any, keywords: Any, answer: Any) -> None:
        episode = self._episode(new=method == "reset" or not self._env.agents)
        self._post(Event(method, episode, answer[0], answer[-1]))


class GymnasiumEvents(Events):
    """What follows an episode's last step is another, in an environment that resets itself."""

    def __init__(self, env: Any, team: GymnasiumTeam) -> None:
        super().__init__()
        self._team, self._was_over = team, False
        self._resets_a_step_late = any("gymnasium.Autoreset" in kinds_of(e) for e in layers(env))

    def __call__(self, method: str, arguments: Any, keywords: Any, answer: Any) -> None:
        dialect = self._team.dialect
        answer = dialect.after_reset(answer) if method == "reset" else dialect.after_step(answer)
        self._team.count(answer[0])
        was_reset = method == "reset" or (self._was_over and self._resets_a_step_late)
        flags = (each for given in answer[2:4] for each in self._team.flags(given).items())
        ended = self.latest.ended | {agent for agent, flag in flags if flag}
        self._was_over = not was_reset and len(ended) == len(self._team.possible_agents)
        new = was_reset or self._was_over
        ended = frozenset() if new else ended
        self._post(Event(method, self._episode(new=new), answer[0], answer[-1], ended))


class RLlibEvents(Events):
    """Only the answers say who is playing, so its teams share one adapter, which hears them."""

    def __init__(self, team: RLlibTeam) -> None:
        super().__init__()
        self.team = team

    def __call__(self, method: str, arguments: Any, keywords: Any, answer: Any) -> None:
        (self.team.after_reset if method == "reset" else self.team.after_step)(answer)
        episode = self._episode(new=method == "reset" or not self.team.agents)
        self._post(Event(method, episode, answer[0], answer[-1]))


class Transition(NamedTuple):
    """A pure call, in arrays that may be traced."""

    before: Any
    after: Any
    begins: Any
    """Whether an episode begins with `after`."""
    observations: Any = None
    infos: Any = None


class PureEvents(Events):
    """A state belongs to the episode of the state that it came from."""

    is_pure = True

    def __init__(self) -> None:
        super().__init__()
        self._episode_of: dict[bytes, int] = {}

    @abc.abstractmethod
    def transition(self, method: str, arguments: Any, keywords: Any, answer: Any) -> Transition: ...

    def __call__(self, method: str, arguments: Any, keywords: Any, answer: Any) -> None:
        leaves = jax.tree.leaves((arguments, keywords, answer))
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
        if traced and not self._inboxes:
            return
        leaves, structure = jax.tree.flatten(self.transition(method, arguments, keywords, answer))

        def record(*arrays: Any) -> None:
            self._record(method, jax.tree.unflatten(structure, map(np.array, arrays)))

        if traced:
            _call_back(record, *map(_array, leaves))
        else:
            jax.effects_barrier()
            record(*map(_array, leaves))

    def _record(self, method: str, step: Transition) -> None:
        known = None if step.begins else self._episode_of.get(_digest(step.before))
        episode = self._episode(new=bool(step.begins)) if known is None else known
        self._episode_of.pop(state := _digest(step.after), None)
        self._episode_of[state] = episode
        if len(self._episode_of) > STATES_KEPT:
            del self._episode_of[next(iter(self._episode_of))]
        # What follows the last `step_env` comes from a reset, and has masks of its own.
        infos = None if method == "step_env" and step.begins else step.infos
        self._post(Event(method, episode, step.observations, infos))


class JaxMarlEvents(PureEvents):
    """A `step` that was jitted before anyone listened still calls `step_env`."""

    methods = ("reset", "step", "step_env")

    def __init__(self, game: JaxMarl) -> None:
        super().__init__()
        self._game = game

    def transition(self, method: str, arguments: Any, keywords: Any, answer: Any) -> Transition:
        observations, state, *rest = answer
        masks = self._game.answer(observations, state, {}).masks
        infos = {agent: {"action_mask": mask} for agent, mask in masks.items()}
        if method == "reset":
            return Transition(None, state, True, observations, infos)
        before = _state(arguments, keywords, 1)
        return Transition(before, state, rest[1]["__all__"], observations, infos)


class JumanjiEvents(PureEvents):
    """Under `AutoResetWrapper`, a last timestep holds the next episode's first observation."""

    def transition(self, method: str, arguments: Any, keywords: Any, answer: Any) -> Transition:
        state, timestep = answer
        before = None if method == "reset" else _state(arguments, keywords, 0)
        return Transition(before, state, ~timestep.mid(), timestep.observation)


class EnvEvents(PureEvents):
    methods = ("reset", "step", "observe")

    def transition(self, method: str, arguments: Any, keywords: Any, answer: Any) -> Transition:
        if method == "reset":
            return Transition(None, answer, True)
        state = _state(arguments, keywords, 1)
        if method == "observe":
            return Transition(state, state, False, answer)
        return Transition(state, answer[0], answer[1].done)


def _state(arguments: Any, keywords: Any, position: int) -> Any:
    return arguments[position] if len(arguments) > position else keywords.get("state")


def _array(leaf: Any) -> jax.Array:
    leaf = jnp.asarray(leaf)
    is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(leaf) if is_key else leaf


def _digest(state: Any) -> bytes:
    return hashlib.sha256(b"".join(leaf.tobytes() for leaf in jax.tree.leaves(state))).digest()


def _call_back(function: Any, *arrays: jax.Array) -> None:
    """Not under `vmap`: a team plays one game, and a batch would make a call for each of many."""

    @jax.custom_batching.custom_vmap
    def call(*arrays: jax.Array) -> tuple[()]:
        jax.debug.callback(function, *arrays, ordered=True)
        return ()

    call.def_vmap(lambda size, batched, *arrays: ((), ()))
    call(*map(jax.lax.stop_gradient, arrays))
