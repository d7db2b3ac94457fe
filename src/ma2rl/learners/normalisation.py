"""Observation normalisation: fitting a policy's `Scaling` to the rows that it meets in training.

A column's origin is set at first sight. Its gain is set once it varies, and cut only if its values
outgrow it by far. So inputs hold still while the policy learns.

Statistics are over a column's distinct values. Then it does not matter how many rows leave it at
zero, how large the team is, or how rarely a flag is set.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ma2rl.backend.placement import gather_over_devices, max_over_devices
from ma2rl.core.types import Layout, Observation
from ma2rl.nn import Scaling

# A gain is cut once the scaled values' root mean square, at first 1, has grown to this.
OUTGROWN = 5.0
# A lowest or highest value is a marker if it lies this many times the others' range from them.
MARKER_GAP = 4.0
# With this many distinct values, half that gap will do, and outliers can be told.
MANY_VALUES = 20
# An outlier lies this many times further from the median than nine in ten values do.
OUTLIER_DISTANCE = 20.0
# Values within this share of their size differ by rounding alone.
ROUNDING = 4 * float(np.finfo(np.float32).eps)
# Row 0 is scaled apart if one scale for all rows would shrink the others this much.
SQUASHED = 5.0
# After this share of a run a policy could not adapt to a new gain, so columns can only wake.
SETTLED = 0.75
# A rollout's rows are cut into this many parts, and each gives two values of every column.
SAMPLE_PARTS = 128

Columns = Float[Array, " feature"]
Flags = Bool[Array, " feature"]
Sample = Float[Array, "feature value"]
"""NaN where there is none."""


class Distinct(NamedTuple):
    """Each column's distinct values: those of a sorted sample that are `kept`."""

    values: Sample
    kept: Bool[Array, "feature value"]

    @property
    def size(self) -> Array:
        return self.kept.sum(-1)

    @property
    def low(self) -> Columns:
        return self.values.min(-1, where=self.kept, initial=jnp.inf)

    @property
    def high(self) -> Columns:
        return self.values.max(-1, where=self.kept, initial=-jnp.inf)

    @property
    def varies(self) -> Flags:
        return self.high - self.low > ROUNDING * jnp.abs(self.low)

    def where(self, wanted: Array) -> "Distinct":
        return Distinct(self.values, self.kept & wanted)

    def mean(self) -> Columns:
        low = self.low  # Counted from here, a far origin costs no digits.
        return low + (self.values - low[..., None]).mean(-1, where=self.kept)

    def spread(self, origin: Columns) -> Columns:
        """The root mean square distance from `origin`. It is 0 without values."""
        distances = jnp.where(self.kept, jnp.abs(self.values - origin[..., None]), 0.0)
        unit = distances.max(-1)  # So that no square overflows.
        squares = jnp.square(distances / unit[..., None]).sum(-1) / self.size
        return jnp.where(unit > 0, unit * jnp.sqrt(squares), 0.0)

    def without_outliers(self) -> "Distinct":
        count, rank = self.size[..., None], self.kept.cumsum(-1)
        low, median, high = (
            self.where(rank > jnp.floor(share * (count - 1))).low[..., None]
            for share in (0.06, 0.5, 0.94)
        )
        reach = OUTLIER_DISTANCE * jnp.maximum(median - low, high - median)
        return self.where((count < MANY_VALUES) | (jnp.abs(self.values - median) <= reach))


def refitted(
    scaling: Scaling, layout: Layout, observations: Sequence[Observation], progress: Array
) -> Scaling:
    """To each group's rollout, once this share of the run is done."""
    own, others, states = [], [], []
    for seen in observations:
        known = seen.present & seen.alive[..., None] & seen.unmasked().known
        if layout.features:
            own.append(sampled(seen.entities[..., 0, :], known[..., 0]))
            others.append(sampled(seen.entities[..., 1:, :], known[..., 1:]))
        if seen.state is not None:
            states.append(sampled(seen.state, jnp.ones(seen.state.shape[:-1], bool)))

    def joined(samples: list[Sample]) -> Sample:
        return gather_over_devices(jnp.concatenate(samples, -1))

    of_state, settled = scaling.of_state, progress > SETTLED
    if of_state is not None:
        unnamed = Layout(layout.family, tuple(map(str, range(layout.state_size))))
        of_state = fitted(of_state, unnamed, joined(states), joined(states)[:, :0], settled)
    image_gains = {
        name: fitted_gain(gain, [seen.images[name] for seen in observations], settled)
        for name, gain in scaling.image_gains.items()
    }
    if layout.features:
        scaling = fitted(scaling, layout, joined(own), joined(others), settled)
    return replace(scaling, of_state=of_state, image_gains=image_gains)


def fitted_gain(gain: Array, images: Sequence[Array], settled: Array) -> Array:
    """Each channel's largest value comes out as 1. Zero stays zero, since most grids are sparse."""

    def largest(pixels: Array) -> Array:
        pixels = jnp.abs(pixels).reshape(-1, *pixels.shape[-gain.ndim :]).max(0)
        shared = [axis for axis, length in enumerate(gain.shape) if length == 1]
        return pixels.max(shared, keepdims=True).astype(jnp.float32)

    reach = max_over_devices(jnp.stack(list(map(largest, images))).max(0))
    return _regained(gain, reach, ~settled | (gain == 0))


def sampled(rows: Float[Array, "*row feature"], known: Bool[Array, "*row"]) -> Sample:
    """From each part of the rows, any value and one that differs from it, so rare ones show too."""
    rows = jnp.where(known[..., None] & jnp.isfinite(rows), rows, jnp.nan)
    rows = rows.reshape(-1, rows.shape[-1])
    if len(rows) <= 2 * SAMPLE_PARTS:
        return rows.T
    length = -(-len(rows) // SAMPLE_PARTS)
    rows = jnp.pad(rows, [(0, SAMPLE_PARTS * length - len(rows)), (0, 0)], constant_values=jnp.nan)
    rows = rows.reshape(SAMPLE_PARTS, length, -1)
    # Each part starts at another place, or all might start at one agent's row for one entity.
    starts = np.random.default_rng(0).integers(length, size=(SAMPLE_PARTS, 1, 1), dtype=np.int32)
    turns = jnp.arange(length)[:, None] - starts
    turns = jnp.where(turns < 0, turns + length, turns)

    def first(wanted: Array) -> Array:
        turn = jnp.where(wanted, turns, length).min(1, keepdims=True)
        return jnp.take_along_axis(rows, (turn + starts) % length, axis=1)

    one = first(~jnp.isnan(rows))
    other = first(jnp.abs(rows - one) > 0)
    return jnp.concatenate([one, other])[:, 0].T


def fitted(
    scaling: Scaling, layout: Layout, own: Sample, others: Sample, settled: Array | bool = False
) -> Scaling:
    """To samples of row 0, and of the other rows."""
    geometry, names = layout.geometry, np.array(layout.features)
    counted = np.isin(names, layout.counted)
    lengths = np.isin(names, (*geometry.offset, geometry.distance or "") if geometry else ())
    positions = np.isin(names, (geometry and geometry.position) or ())
    origin, gain, marker = scaling.origin, scaling.gain, scaling.marker
    own_origin, own_gain, unsettled = scaling.own_origin, scaling.own_gain, ~jnp.asarray(settled)
    fresh, (values, in_row_0, in_others) = ~gain.any(), _distinct(own, others)

    if others.size:  # Row 0 may be on another scale, as a place in the world is beside offsets.
        in_row_0, rest = in_row_0.without_outliers(), in_others.without_outliers()
        parting = unsettled & ~counted & ~positions & (own_gain == 0) & _lie_apart(in_row_0, rest)
        apart = parting | (own_gain > 0)
        own_origin = jnp.where(parting, _origin(in_row_0, counted), own_origin)
        own_gain = _regained(own_gain, _spread(in_row_0, own_origin), apart & unsettled)
        values = Distinct(values.values, jnp.where(apart[:, None], in_others.kept, values.kept))
        # The others' scale was fitted to row 0 as well, so it begins afresh.
        fresh |= parting
        gain = jnp.where(parting | (lengths & (parting & lengths).any()), 0.0, gain)

    def spread() -> Columns:
        """Two axes share one, so that directions and distances stay true."""
        usual = values.without_outliers().where(values.values != marker[:, None])
        return _spread(usual, origin, sharing=(lengths, positions))

    changing = (values.size > 0) & (unsettled | (gain == 0))
    near = jnp.abs(values.values - marker[:, None]) < jnp.abs(values.values - origin[:, None])
    ordinary = values.where(near & (values.values != marker[:, None])).size > 0
    marker = jnp.where(changing & ordinary, origin, marker)  # It was a value like any other.

    lone = _lone_value(values, positions)
    centre = _origin(values.where(values.values != lone[:, None]).without_outliers(), counted)
    centre = jnp.where(lengths, jnp.clip(0, values.low, values.high), centre)  # The agent's place
    unmarked = changing & (fresh | ((marker == origin) & ~lengths & ~_suits(gain, spread())))
    # What was a constant may turn out to be a marker, which is no origin.
    origin = jnp.where(unmarked & (fresh | ((gain == 0) & (lone == origin))), centre, origin)
    marker = jnp.where(unmarked, jnp.where(lengths | jnp.isnan(lone), origin, lone), marker)
    gain = _regained(gain, spread(), changing)

    stretch = jnp.ones(())
    if geometry and geometry.position:
        offset, place = (
            gain[i] for i in layout.columns([geometry.offset[0], geometry.position[0]])
        )
        stretch = jnp.where(place > 0, offset / place, 0.0)
    return Scaling(origin, gain, marker, own_origin, own_gain, stretch, tail=jnp.ones(()))


def _distinct(own: Sample, others: Sample) -> tuple[Distinct, Distinct, Distinct]:
    """Of both, and of each."""
    values = jnp.concatenate([own, others], -1)
    is_own = jnp.broadcast_to(np.arange(values.shape[-1]) < own.shape[-1], values.shape)
    values, is_own = jax.lax.sort((values, is_own))  # Being stable, it keeps `own` first.
    finite, first = ~jnp.isnan(values), np.arange(values.shape[-1]) == 0
    new = finite & (first | (values != jnp.roll(values, 1, -1)))
    new_other = finite & ~is_own & (new | jnp.roll(is_own, 1, -1))
    return Distinct(values, new), Distinct(values, new & is_own), Distinct(values, new_other)


def _lie_apart(own: Distinct, others: Distinct) -> Flags:
    means = own.mean(), others.mean()
    own_spread, others_spread = own.spread(means[0]), others.spread(means[1])
    reach = jnp.maximum(jnp.abs(means[0] - means[1]), jnp.maximum(own_spread, others_spread))
    # An agent's own values may lie close together only so far, as its health does at first.
    narrow = (own.size >= MANY_VALUES) & (reach > SQUASHED**2 * own_spread)
    # A constant is a marker, or a value like any other.
    return own.varies & others.varies & (narrow | (reach > SQUASHED * others_spread))


def _lone_value(values: Distinct, positions: np.ndarray) -> Columns:
    """The lowest or highest value, if it lies far from the rest. Else NaN."""
    gap = jnp.where(values.size < MANY_VALUES, MARKER_GAP, MARKER_GAP / 2)
    lone = jnp.full_like(values.low, jnp.nan)
    for end in (values.high, values.low):
        rest = values.where(values.values != end[:, None])
        distance = jnp.maximum(rest.low - end, end - rest.high)
        lone = jnp.where(rest.varies & (distance > gap * (rest.high - rest.low)), end, lone)
    # A position that is fixed in row 0 is 0 in the other rows.
    fixed = positions & (values.size == 2) & ((values.low == 0) | (values.high == 0))
    return jnp.where(fixed, 0.0, lone)


def _origin(values: Distinct, counted: np.ndarray) -> Columns:
    """Flags come out as 0 and 1, and anything else is centred."""
    centre = jnp.where((values.size <= 2) | counted, values.low, values.mean())
    return jnp.where(counted & (values.size == 1), 0.0, centre)


def _spread(values: Distinct, origin: Columns, sharing: Sequence[np.ndarray] = ()) -> Columns:
    """Of the values that lie off the origin. Each set of columns in `sharing` has one."""
    rounding = ROUNDING * jnp.maximum(jnp.abs(origin), jnp.abs(values.low))  # See `mean`.
    values = values.where(jnp.abs(values.values - origin[:, None]) > rounding[:, None])
    spread = values.spread(origin)
    for columns in filter(np.any, sharing):
        counts = columns * values.size
        squares = jnp.where(columns, counts * jnp.square(spread), 0.0)
        spread = jnp.where(columns, jnp.sqrt(squares.sum() / counts.sum().clip(1)), spread)
    return spread


def _suits(gain: Columns, spread: Columns) -> Flags:
    return (gain > 0) & (gain * spread <= OUTGROWN)


def _regained(gain: Columns, spread: Columns, changing: Flags) -> Columns:
    return jnp.where(changing & (spread > 0) & ~_suits(gain, spread), 1 / spread, gain)
