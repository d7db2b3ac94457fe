"""Observations and outcomes as NumPy records."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from ma2rl.core.spaces import code_length
from ma2rl.core.trees import assembled
from ma2rl.core.types import Layout, Observation, Outcome, Size
from ma2rl.envs.host import HostEnv

Record = TypeVar("Record", Observation, Outcome)


def observation_dtype(layout: Layout, size: Size, *, places: bool = False) -> np.dtype:
    """The shape and type of each field of an `Observation`."""
    agents, rows, targets = size
    fields: list[Any] = [
        ("entities", "f4", (agents, rows, len(layout.features))),
        ("visible", "?", (agents, rows)),
        ("present", "?", (agents, rows)),
        ("target_rows", "i4", (agents, targets)),
        ("action_mask", "?", (agents, layout.own_options + targets)),
        ("alive", "?", (agents,)),
    ]
    if layout.row_order == "ids":
        fields.append(("ids", "i4", (agents, rows)))
    if places:
        fields.append(("places", "f4", (agents, 2)))
    if layout.state_size:
        fields.append(("state", "f4", (layout.state_size,)))
    if images := [(x.name, x.dtype, (agents, *x.kept_shape)) for x in layout.images]:
        fields.append(("images", np.dtype(images, align=True)))
    return np.dtype(fields, align=True)


def outcome_dtype(size: Size, *, by_agent: bool) -> np.dtype:
    reward = ("reward", "f4", (size.agents,) if by_agent else ())
    return np.dtype([reward, ("terminated", "?"), ("truncated", "?"), ("won", "?")], align=True)


def blank_codes(layout: Layout, agents: int) -> np.ndarray:
    if (space := layout.action_space) is None:
        return np.zeros(agents, np.int32)
    return np.zeros((agents, code_length(space)), np.float32)


def step_dtype(env: HostEnv) -> np.dtype:
    """One copy's answer. `scripted` is what the task's script, if it has one, would do next."""
    seen = observation_dtype(env.layout, env.size, places=env.gives_places)
    codes = blank_codes(env.layout, env.size.agents)
    outcome = outcome_dtype(env.size, by_agent=env.rewards_by_agent)
    fields = [("outcome", outcome), ("successor", seen), ("next", seen)]
    return np.dtype([*fields, ("scripted", codes.dtype, codes.shape)], align=True)


def unpacked(kind: type[Record], records: np.ndarray) -> Record:
    """Its arrays are views of the records."""
    absent: dict[str, Any] = {"info": {}, "shaping": None, "credit": None}
    if kind is Observation:
        absent = {"state": None, "images": {}, "ids": None, "beyond": None, "places": None}
    return assembled(kind, **absent | _fields(records))


def store(records: np.ndarray, values: Mapping[int, Any]) -> None:
    """By index. One assignment for each field is far quicker than one for each record."""
    if not values:
        return
    index = slice(None) if len(values) == len(records) else list(values)
    given = [each if isinstance(each, dict) else vars(each) for each in values.values()]
    for name in records.dtype.names or ():
        if records.dtype[name].names:
            store(records[name], dict(zip(values, (each[name] for each in given), strict=True)))
        else:
            records[name][index] = [each[name] for each in given]


def _fields(records: np.ndarray) -> dict[str, Any]:
    by_name = ((name, records[name]) for name in records.dtype.names or ())
    return {name: _fields(each) if each.dtype.names else each for name, each in by_name}
