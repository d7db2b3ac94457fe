"""MA2RL's memory as one array, which is what `Policy.act` and an ONNX model hand to their callers.

No agent tracks itself, so row 0 of its table of tracks holds the rest of its memory.
"""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ma2rl.algorithms.ma2rl import MA2RL
from ma2rl.algorithms.tables import is_own, widened
from ma2rl.algorithms.talking import Talking
from ma2rl.algorithms.vision import WithVision
from ma2rl.core.messages import Message
from ma2rl.core.network import Memory, Network, Output
from ma2rl.core.types import View

Table = Float[Array, "*row column"]


class Packed(Network):
    network: Any
    """`MA2RL` or `Talking`."""

    def blank_memory(self, rows: int) -> Table:
        return self._packed(self.network.blank_memory(rows))

    def blank_noise(self, rows: int) -> Any:
        return self.network.blank_noise(rows)

    def message(self, memory: Table) -> Message:
        message: Message = self.network.message(self._unpacked(memory))
        return message

    def hear(self, memory: Table, inbox: Message, agent: Int[Array, ""] | None) -> Table:
        return self._packed(self.network.hear(self._unpacked(memory), inbox, agent))

    def decide(self, view: View, percept: Any, recalled: Any, noise: Any) -> Output:
        output: Output = self.network.decide(view, percept, recalled, noise)
        return output

    def after_action(self, memory: Table, action: Array) -> Table:
        later = self.network.after_action(before := self._unpacked(memory), action)
        return memory if later is before else self._packed(later)

    def __call__(self, view: View, memory: Table, noise: Any) -> tuple[Output, Table]:
        output, later = self.network(view, self._unpacked(memory), noise)
        return output, self._packed(later)

    def _packed(self, memory: Memory) -> Table:
        own, by_row = self._apart(memory)
        vector = jnp.concatenate(own)
        if not by_row:
            return vector
        table = jnp.concatenate([x if x.ndim == 2 else x[:, None] for x in by_row], axis=-1)
        columns = max(len(vector), table.shape[1])
        first = is_own(table.shape[0])[:, None]
        return jnp.where(first, widened(vector, columns), widened(table, columns))

    def _unpacked(self, table: Table) -> Memory:
        own, by_row = self._apart(blank := self._shapes(rows=1))
        if not by_row:
            return jax.tree.unflatten(jax.tree.structure(blank), _split(table, own))
        parts = _split(jnp.where(is_own(table.shape[0])[:, None], 0.0, table), by_row)
        tables = (x if like.ndim == 2 else x[:, 0] for x, like in zip(parts, by_row, strict=True))
        vectors = iter(_split(table[0], own))
        leaves = [next(tables if flag else vectors) for flag in self._by_row()]
        return jax.tree.unflatten(jax.tree.structure(blank), leaves)

    def _apart(self, memory: Memory) -> tuple[list[Any], list[Any]]:
        """Its vectors, and its arrays that have an entry for each row."""
        pairs = list(zip(jax.tree.leaves(memory), self._by_row(), strict=True))
        return [x for x, flag in pairs if not flag], [x for x, flag in pairs if flag]

    def _by_row(self) -> list[bool]:
        one, two = (jax.tree.leaves(self._shapes(rows)) for rows in (1, 2))
        return [x.shape != y.shape for x, y in zip(one, two, strict=True)]

    def _shapes(self, rows: int) -> Memory:
        return jax.eval_shape(lambda: self.network.blank_memory(rows))


def with_packed_memory(network: Network) -> Network:
    if isinstance(network, WithVision):
        inner = with_packed_memory(network.network)
        outer: Network = eqx.tree_at(lambda each: each.network, network, inner)
        return outer
    return Packed(network) if isinstance(network, MA2RL | Talking) else network


def _split(table: Table, parts: list[Any]) -> list[Array]:
    return jnp.split(table, np.cumsum([math.prod(part.shape) for part in parts]), axis=-1)[:-1]
