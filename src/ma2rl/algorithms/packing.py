"""MA2RL's memory as one array, which is what `Policy.act` and an ONNX model hand to their callers.

No agent tracks itself, so row 0 of its table of tracks holds the rest of its memory.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ma2rl.algorithms.ma2rl import MA2RL, Memory
from ma2rl.algorithms.tables import is_own, widened
from ma2rl.algorithms.tracks import Tracks
from ma2rl.algorithms.vision import WithVision
from ma2rl.core.network import Network, Output
from ma2rl.core.types import View

Table = Float[Array, "*row column"]


class Packed(Network):
    network: MA2RL

    def blank_memory(self, rows: int) -> Table:
        return _packed(self.network.blank_memory(rows))

    def blank_noise(self, rows: int) -> Any:
        return self.network.blank_noise(rows)

    def decide(self, view: View, percept: Any, recalled: Any, noise: Any) -> Output:
        return self.network.decide(view, percept, recalled, noise)

    def after_action(self, memory: Table, action: Array) -> Table:
        if not self.network.actions:
            return memory
        return _packed(self.network.after_action(self._unpacked(memory), action))

    def __call__(self, view: View, memory: Table, noise: Any) -> tuple[Output, Table]:
        output, later = self.network(view, self._unpacked(memory), noise)
        return output, _packed(later)

    def _unpacked(self, table: Table) -> Memory:
        *own, tracks, ids = jax.eval_shape(lambda: self.network.blank_memory(1))
        state, row, action = _split(table if tracks is None else table[0], own)
        if tracks is None:
            return Memory(state, row, action, None, None)
        *parts, ids = _split(jnp.where(is_own(table.shape[0])[:, None], 0.0, table), [*tracks, ids])
        return Memory(state, row, action, Tracks(*parts), ids[:, 0])


def with_packed_memory(network: Network) -> Network:
    if isinstance(network, WithVision):
        inner = with_packed_memory(network.network)
        outer: Network = eqx.tree_at(lambda each: each.network, network, inner)
        return outer
    return Packed(network) if isinstance(network, MA2RL) else network


def _packed(memory: Memory) -> Table:
    own = jnp.concatenate([memory.state, memory.own, memory.action])
    if memory.tracks is None or memory.ids is None:
        return own
    table = jnp.concatenate([*memory.tracks, memory.ids[:, None]], axis=-1)
    columns = max(len(own), table.shape[1])
    return jnp.where(
        is_own(table.shape[0])[:, None], widened(own, columns), widened(table, columns)
    )


def _split(table: Table, parts: Any) -> list[Array]:
    return jnp.split(table, np.cumsum([part.shape[-1] for part in parts]), axis=-1)[:-1]
