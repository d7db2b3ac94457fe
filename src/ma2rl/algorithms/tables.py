"""What a memory that is kept by row needs: the task's geometry, and room for the agent's state."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ma2rl.core.types import Layout

Row = Float[Array, " feature"]
Rows = Float[Array, "row feature"]


def is_own(rows: int) -> Bool[Array, " row"]:
    return jnp.arange(rows) == 0


def least(values: Float[Array, "*batch item"]) -> Bool[Array, "*batch item"]:
    """One-hot."""
    return values.argmin(-1)[..., None] == jnp.arange(values.shape[-1])


def offsets(layout: Layout, row: Row) -> Float[Array, " 2"]:
    assert layout.geometry is not None
    return jnp.stack([row[column] for column in layout.columns(layout.geometry.offset)])


def widened(values: Float[Array, "*row narrow"], columns: int) -> Float[Array, "*row column"]:
    """With zeros on the right."""
    zeros = jnp.zeros((*values.shape[:-1], columns - values.shape[-1]))
    return jnp.concatenate([values, zeros], axis=-1)


def has_position(layout: Layout) -> bool:
    return layout.geometry is not None and layout.geometry.position is not None


def as_offset(layout: Layout, own: Row, stretch: Float[Array, ""] | None) -> Row:
    """The agent's position, moved to the offset columns. Zero if the task does not give it."""
    geometry = layout.geometry
    carry = np.zeros((len(layout.features),) * 2, np.float32)
    if geometry is not None and geometry.position is not None:
        scale = geometry.offset_scale / geometry.position_scale
        carry[layout.columns(geometry.position), layout.columns(geometry.offset)] = scale
    place = own @ carry
    return place if stretch is None else stretch * place


def with_distances(layout: Layout, rows: Rows) -> Rows:
    """With a distance column that agrees with the offsets."""
    geometry = layout.geometry
    if geometry is None or geometry.distance is None:
        return rows
    dx, dy = (rows[:, column : column + 1] for column in layout.columns(geometry.offset))
    is_distance = np.array(layout.features) == geometry.distance
    # A root of zero has no gradient.
    return jnp.where(is_distance, jnp.sqrt(dx * dx + dy * dy + 1e-12), rows)
