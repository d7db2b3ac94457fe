"""Fitting a policy's `Scaling` to the rows that it meets in training.

A column's origin is set at first sight. Its gain is set once it varies, and cut only if its values
outgrow it by far. So inputs hold still while the policy learns, as running averages would not.

Statistics are over a column's distinct values. Then it does not matter how many rows leave it at
zero, how large the team is, or how rarely a flag is set.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Float

from ma2rl.core.types import Layout, Observation
from ma2rl.nn import Scaling
from ma2rl.nn.layers import parameter

# A gain is cut once the scaled values' root mean square, at first 1, has grown to this.
OUTGROWN = 5.0
# A lowest or highest value is a marker if it lies this many times the others' range from them.
MARKER_GAP = 4.0
# With this many distinct values, half that gap will do, and outliers can be told.
MANY_VALUES = 20
# An outlier lies this many times further from the median than nine in ten values do.
OUTLIER_DISTANCE = 20.0
# Values within this many of float32's steps differ by rounding alone.
ROUNDING_STEPS = 4
# Row 0 is scaled apart if one scale for all rows would shrink the others this much.
SQUASHED = 5.0
# After this share of a run a policy could not adapt to a new gain, so columns can only wake.
SETTLED = 0.75
# About this many values of a rollout are read.
SAMPLE_VALUES = 2**21

Values = Float[np.ndarray, " value"]
Table = Float[np.ndarray, "row feature"]


def calibration_due(updates: int, total: int) -> bool:
    """Often at first, and then now and again."""
    return (updates < 16 or updates % 8 == 0) and updates <= SETTLED * total


def fitted(
    scaling: Scaling, layout: Layout, observations: Sequence[Any], *, settled: bool = False
) -> Scaling:
    """To each task's rollout. Once `settled`, no column that is being read changes."""
    of_state = scaling.of_state
    if of_state is not None:
        states = np.concatenate([np.concatenate(seen.state) for seen in observations])
        unnamed = Layout(layout.family, tuple(map(str, range(layout.state_size))))
        states = states[np.isfinite(states).all(-1)]
        of_state = calibrated(of_state, unnamed, states, states[:0], settled=settled)
    rows = known_rows(observations)
    return replace(calibrated(scaling, layout, *rows, settled=settled), of_state=of_state)


def known_rows(observations: Sequence[Observation]) -> tuple[Table, Table]:
    """From the first episodes of each task's rollout: agents' own rows, and the known others."""

    def sample(seen: Any) -> tuple[Table, Table]:
        envs = math.ceil(SAMPLE_VALUES / len(observations) / seen.entities[:, 0].size)
        rows, visible, present = (x[:, :envs] for x in (seen.entities, seen.visible, seen.present))
        known = present & seen.alive[:, :envs, :, None] & (visible | rows.any(-1))
        known &= np.isfinite(rows).all(-1)
        return rows[..., 0, :][known[..., 0]], rows[..., 1:, :][known[..., 1:]]

    own, others = zip(*map(sample, observations), strict=True)
    return np.concatenate(own), np.concatenate(others)


def calibrated(
    scaling: Scaling, layout: Layout, own: Table, others: Table, *, settled: bool = False
) -> Scaling:
    if not len(own):
        return scaling
    values = []
    for column, name in enumerate(layout.features):
        mine, theirs = (np.unique(rows[:, column]).astype(float) for rows in (own, others))
        if not (settled or name in layout.counted or column in _positions(layout)):
            scaling = _with_own_row(scaling, layout, column, mine, theirs)
        values.append(theirs if scaling.own_gain[column] else np.union1d(mine, theirs))
    scaling = replace(scaling, tail=parameter(np.ones(())))
    return _with_columns(scaling, layout, values, settled=settled)


def _with_own_row(
    scaling: Scaling, layout: Layout, column: int, own: Values, others: Values
) -> Scaling:
    """With row 0 of this column fitted by itself, if it lies apart or ever has."""
    if not (scaling.own_gain[column] or _lie_apart(own, others)):
        return scaling
    names = "origin", "gain", "marker", "own_origin", "own_gain"
    arrays = {name: np.array(getattr(scaling, name), float) for name in names}
    origin, gain, marker, own_origin, own_gain = arrays.values()
    if not own_gain[column]:
        own_origin[column] = _origin(own, counted=False)
        if gain.any():  # The others' scale was fitted to row 0 as well, so it begins afresh.
            is_length = layout.features[column] in _lengths(layout)
            origin[column] = marker[column] = 0 if is_length else _origin(others, counted=False)
            gain[list(next(each for each in _sharing_a_gain(layout) if column in each))] = 0
    spread = _spread({column: own}, own_origin, own_origin)
    if spread and not _suits(own_gain[column], spread):
        own_gain[column] = 1 / spread
    return replace(scaling, **{name: parameter(each) for name, each in arrays.items()})


def _lie_apart(own: Values, others: Values) -> bool:
    """As where row 0 holds the agent's place in the world, and the other rows offsets from it."""
    if not all(len(each) and _beyond_rounding(each, each[0]).any() for each in (own, others)):
        return False  # A constant is a marker, or a value like any other.
    own, others = _without_outliers(own), _without_outliers(others)
    reach = max(abs(own.mean() - others.mean()), own.std(), others.std())
    # An agent's own values may lie close together only so far, as its health does at first.
    narrow = len(own) >= MANY_VALUES and reach > SQUASHED**2 * own.std()
    return bool(narrow or reach > SQUASHED * others.std())


def _with_columns(
    scaling: Scaling, layout: Layout, distinct: Sequence[Values], *, settled: bool
) -> Scaling:
    origin, gain, marker = (
        np.array(each, float) for each in (scaling.origin, scaling.gain, scaling.marker)
    )
    first_sight = not gain.any()
    for columns in _sharing_a_gain(layout):
        values = {column: distinct[column] for column in columns}
        if (settled and gain[columns[0]]) or not all(map(len, values.values())):
            continue
        for column, each in values.items():
            near = np.abs(each - marker[column]) < np.abs(each - origin[column])
            if (near & (each != marker[column])).any():  # It was a value like any other.
                marker[column] = origin[column]
        if not first_sight and _suits(gain[columns[0]], _spread(values, origin, marker)):
            continue
        for column in columns:
            if layout.features[column] in _lengths(layout):
                if first_sight:  # Zero is the agent's own place, however far off all else is.
                    origin[column] = marker[column] = np.clip(0, *values[column][[0, -1]])
            elif first_sight or marker[column] == origin[column]:
                usual, lone = _without_marker(values[column], position=column in _positions(layout))
                # What was a constant may turn out to be a marker, which is no origin.
                if first_sight or (gain[column] == 0 and lone == origin[column]):
                    origin[column] = _origin(
                        usual, counted=layout.features[column] in layout.counted
                    )
                marker[column] = origin[column] if lone is None else lone
        spread = _spread(values, origin, marker)
        if spread and not _suits(gain[columns[0]], spread):
            gain[list(columns)] = 1 / spread

    stretch = 1.0
    if (geometry := layout.geometry) and geometry.position:
        offset, position = gain[list(layout.columns([geometry.offset[0], geometry.position[0]]))]
        stretch = offset / position if position else 0.0
    fields = {"origin": origin, "gain": gain, "marker": marker, "stretch": np.array(stretch)}
    return replace(scaling, **{name: parameter(each) for name, each in fields.items()})


def _lengths(layout: Layout) -> tuple[str, ...]:
    """The columns that measure from the agent."""
    geometry = layout.geometry
    return (*geometry.offset, *filter(None, [geometry.distance])) if geometry else ()


def _positions(layout: Layout) -> tuple[int, ...]:
    return layout.columns((layout.geometry and layout.geometry.position) or ())


def _sharing_a_gain(layout: Layout) -> Iterator[tuple[int, ...]]:
    """Two axes share a gain, so that directions and distances stay true."""
    groups = [_lengths(layout), [layout.features[column] for column in _positions(layout)]]
    yield from (layout.columns(group) for group in groups if group)
    for column, name in enumerate(layout.features):
        if not any(name in group for group in groups):
            yield (column,)


def _origin(values: Values, *, counted: bool) -> float:
    """Flags come out as 0 and 1, and anything else is centred."""
    if len(values) == 1 and counted:
        return 0.0
    return float(
        values[0] if len(values) <= 2 or counted else np.float32(_without_outliers(values).mean())
    )


def _without_outliers(values: Values) -> Values:
    if len(values) < MANY_VALUES:
        return values
    distances = np.abs(values - np.median(values))
    return values[distances <= OUTLIER_DISTANCE * np.quantile(distances, 0.9)]


def _without_marker(values: Values, *, position: bool) -> tuple[Values, float | None]:
    if position and len(values) == 2 and 0 in values:  # It is fixed, and 0 in the other rows.
        return values[values != 0], 0.0
    gap = MARKER_GAP if len(values) < MANY_VALUES else MARKER_GAP / 2
    for lone, rest in ((values[0], values[1:]), (values[-1], values[:-1])):
        varied = len(rest) and _beyond_rounding(rest, rest[0]).any()
        if varied and np.abs(rest - lone).min() > gap * np.ptp(rest):
            return rest, float(lone)
    return values, None


def _spread(values: dict[int, Values], origin: np.ndarray, marker: np.ndarray) -> float:
    """The root mean square distance from the origin, of the values that lie off it."""
    distances = np.concatenate(
        [
            each[_beyond_rounding(each, origin[column]) & (each != marker[column])] - origin[column]
            for column, each in zip(values, map(_without_outliers, values.values()), strict=True)
        ]
    )
    return math.sqrt(np.square(distances).mean()) if len(distances) else 0.0


def _beyond_rounding(values: Values, other: float) -> np.ndarray:
    return np.asarray(np.abs(values - other) > ROUNDING_STEPS * np.spacing(np.float32(abs(other))))


def _suits(gain: float, spread: float) -> bool:
    return gain > 0 and gain * spread <= OUTGROWN
