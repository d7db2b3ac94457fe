"""Between a PettingZoo environment's dicts and a team's arrays."""

import abc
import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ma2rl.core.bots import BotFunction
from ma2rl.core.errors import import_extra
from ma2rl.core.nested_masks import FORMS, flat_mask
from ma2rl.core.spaces import Space, decode, is_index, option_count, random_code
from ma2rl.core.types import Layout, Observation, Size
from ma2rl.core.user_code import blaming
from ma2rl.envs.adapters.team_actions import Agent, TeamActions, first_options, named
from ma2rl.envs.asking import checked_code
from ma2rl.envs.host import Breach
from ma2rl.envs.records import blank_codes

ByAgent = Mapping[Any, Any]

# In an agent's info, PettingZoo's word for whose turn it is.
ACTIVE_AGENT = "active_agent"
NO_OBSERVATION = "it has no observation.", "return one for every agent in env.agents."


@dataclass(frozen=True)
class Shapes:
    """What every copy of an environment must keep to."""

    layout: Layout
    size: Size


class Reader(abc.ABC):
    """An answer that breaks the contract is noted and patched, so one check finds all faults."""

    shapes: Shapes

    def __init__(self, task: str, env: Any, *, targeted: bool = False) -> None:
        import_extra("gymnasium.spaces", extra="pettingzoo", needed_for="A PettingZoo task")
        with blaming(task, "to list its agents and their action spaces"):
            self.roster = list(dict.fromkeys([*getattr(env, "possible_agents", ()), *env.agents]))
            spaces = {agent: env.action_space(agent) for agent in self.roster}
            self.team_actions = TeamActions(task, spaces, targeted=targeted)
        self.slots: dict[Agent, int] = {}
        self.breaches: list[Breach] = []

    def begin_episode(self) -> None:
        """Agents get their slots in the order in which they appear."""
        self.slots = {}

    @abc.abstractmethod
    def read(self, agents: Sequence[Agent], observations: ByAgent, infos: ByAgent) -> Observation:
        """Only `agents` are alive in it."""

    def actions(self, agents: Sequence[Agent], codes: np.ndarray) -> dict[Agent, Any]:
        """In the environment's own terms. A `Discrete` is a Python number."""
        space = self.shapes.layout.action_space
        team = codes.tolist() if space is None else decode(space, codes)
        own = {
            agent: self.team_actions.own_action(agent, self.slots[agent], team) for agent in agents
        }
        return own if space is None else {a: jax.tree.map(plain, each) for a, each in own.items()}

    def ask(
        self, function: BotFunction, agents: Sequence[Agent], observations: ByAgent, infos: ByAgent
    ) -> np.ndarray:
        """The codes of what a user's function does. An agent that waits is not asked."""
        codes = blank_codes(self.shapes.layout, self.shapes.size.agents)
        for agent in agents:
            given, info = observations[agent], infos.get(agent)
            legal = np.broadcast_to(self.legal(agent, given, info), self.team_actions.options)
            if is_waiting(agent, info):
                codes[self.slots[agent]] = 0 if codes.ndim > 1 else legal.argmax()
            else:
                action = function(agent, given)
                codes[self.slots[agent]] = checked_code(self.team_actions, agent, action, legal)
        return codes

    def assign_slots(self, agents: Sequence[Agent]) -> list[Agent]:
        """Those of `agents` that have a slot, once the new ones have taken theirs."""
        if self.slots.keys() >= set(agents):
            return list(agents)
        capacity = self.shapes.size.agents
        for agent in agents:
            if agent not in self.slots and len(self.slots) == capacity:
                fix = "list every agent that can ever join in possible_agents."
                self.note(agent, f"it joins, and the team has only {capacity} places.", fix)
            else:
                self.slots.setdefault(agent, len(self.slots))
        return [agent for agent in agents if agent in self.slots]

    def note(self, agent: Agent, problem: str, fix: str) -> None:
        self.breaches.append(Breach(named(agent), problem, fix))

    def legal(self, agent: Agent, observed: Any, info: Any) -> Any:
        """An agent's row of the action mask. PettingZoo keeps it in either place."""
        mask, waits = given_mask(observed, info), is_waiting(agent, info)
        if mask is None and not waits and len(self.team_actions.kinds) == 1:
            return True
        space = self.team_actions.own_space(agent)
        if waits:
            return self.team_actions.legal(agent, first_options(space))
        flags = np.ones(option_count(space), bool)
        if mask is not None and is_index(space):
            flags[:] = self.flags(agent, "action_mask", mask, len(flags), "action")
        elif mask is not None:
            try:
                flags = flat_mask(space, mask)
            except ValueError as error:
                self.note(agent, f"action_mask {error}.", FORMS)
        return self.team_actions.legal(agent, flags)

    def flags(self, agent: Agent, key: str, values: Any, count: int, each: str) -> Any:
        flags = as_array(values, None)
        if flags is None:
            problem = f"{key} is missing, or is not an array."
        elif flags.shape != (count,):
            problem = f"{key} has shape {list(flags.shape)}, where [{count}] is expected."
        elif flags.dtype != bool and ((flags != 0) & (flags != 1)).any():
            problem = f"{key} holds values other than true and false."
        else:
            return flags
        self.note(agent, problem, f"give {key} one boolean for each {each}.")
        return True


def is_mapping(value: Any) -> bool:
    """Asking the abstract class takes several times as long, which a light simulator would show."""
    return type(value) is dict or (type(value) is not np.ndarray and isinstance(value, Mapping))


def given_mask(observed: Any, info: Any) -> Any:
    mask = info.get("action_mask") if info is not None and is_mapping(info) else None
    return observed.get("action_mask", mask) if is_mapping(observed) else mask


def filler(space: Space, agent: Agent, observations: ByAgent, infos: ByAgent) -> Any:
    """For one that has ended: the first legal option of each choice, and the middle of a range."""
    legal = flat_mask(space, None)
    with contextlib.suppress(ValueError):  # Nothing vouches for such an agent's mask.
        legal = flat_mask(space, given_mask(observations.get(agent), infos.get(agent)))
    code = random_code(space, legal[None], lambda shape: np.full(shape, 0.5))
    return jax.tree.map(lambda part: plain(part[0, ...]), decode(space, code))


def is_waiting(agent: Agent, info: Any) -> bool:
    """Whether it is another's turn."""
    return is_mapping(info) and info.get(ACTIVE_AGENT, agent) != agent


def family_of(env: Any) -> str:
    """Not the factory's name or path: a policy must outlast a move or a renaming."""
    return str((getattr(env, "metadata", None) or {}).get("name") or "pettingzoo")


def as_array(values: Any, dtype: Any) -> np.ndarray | None:
    try:
        return None if values is None else np.asarray(values, dtype)
    except (TypeError, ValueError):
        return None


def plain(part: np.ndarray) -> Any:
    return part.item() if part.ndim == 0 and part.dtype == np.int64 else part
