"""One action space for a team whose members' own spaces may differ."""

import itertools
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool

from ma2rl.core.errors import InputError
from ma2rl.core.spaces import (
    ROUNDING,
    Discrete,
    Space,
    as_space,
    blocks,
    code_length,
    encode,
    is_index,
    option_count,
)

Agent = Hashable


def named(agent: Agent) -> str:
    return f"agent {agent!r}"


class TeamActions:
    """Choices from 0 up are laid end to end, and an agent's mask leaves it its own.

    Any other spaces become the parts of a tuple, of which an agent uses one. Choices that differ
    only in their number of `targeted` actions are not laid end to end: all start at 0.
    """

    def __init__(self, task: str, spaces: Mapping[Agent, Any], *, targeted: bool = False) -> None:
        own = {}
        for agent, given in spaces.items():
            try:
                own[agent] = as_space(given)
            except InputError as error:
                raise InputError(f"In {task}, for {named(agent)}: {error}") from error
        self.kinds = tuple(dict.fromkeys(own.values()))
        self._kind_of = {agent: self.kinds.index(space) for agent, space in own.items()}
        self._starts = [*itertools.accumulate(map(option_count, self.kinds), initial=0)]
        self.is_one_choice = all(map(is_index, self.kinds))
        self.space: Space = self.kinds[0]
        if targeted and self.is_one_choice:
            self._starts = [0] * len(self.kinds) + [max(map(option_count, self.kinds))]
        if len(self.kinds) > 1:
            self.space = Discrete(self._starts[-1]) if self.is_one_choice else as_space(self.kinds)
        self.options = self._starts[-1]
        # Every part of a tuple must have a legal option, used or not.
        self._withheld = np.concatenate(list(map(first_options, self.kinds)))[: self._starts[-1]]
        self._withheld &= not self.is_one_choice

    def own_space(self, agent: Agent) -> Space:
        return self.kinds[self._kind(agent)]

    def legal(self, agent: Agent, own: Any) -> Any:
        """The team's mask, from the flags of an agent's own options, in NumPy or JAX."""
        if len(self.kinds) == 1:
            return own
        start = self._starts[self._kind(agent)]
        parts = [self._withheld[:start], own, self._withheld[start + len(own) :]]
        return own.__array_namespace__().concat(parts)

    def own_action(self, agent: Agent, slot: Any, actions: Any) -> Any:
        """`actions` are the team's, decoded, and `slot` indexes their first axis."""
        kind = self._kind(agent)
        if self.is_one_choice:
            return actions[slot] - self._starts[kind]
        return jax.tree.map(
            lambda part: part[slot, ...], actions if len(self.kinds) == 1 else actions[kind]
        )

    def code(self, agent: Agent, action: Any, overshoot: float = ROUNDING) -> np.ndarray:
        """The inverse of decoding and `own_action`."""
        kind = self._kind(agent)
        own = encode(self.kinds[kind], action, overshoot)
        if self.is_one_choice:
            return np.asarray(own[0] + self._starts[kind], np.int32)
        unused = [np.zeros(code_length(each), np.float32) for each in self.kinds]
        return np.concatenate([*unused[:kind], own, *unused[kind + 1 :]])

    def _kind(self, agent: Agent) -> int:
        return self._kind_of.get(agent, 0)  # One that was never listed is like the first.


def first_options(space: Space) -> Bool[np.ndarray, " option"]:
    """A mask that leaves nothing to choose."""
    flags = [np.tile(np.arange(each.options) == 0, each.elements) for each in blocks(space)]
    return np.concatenate(flags)
