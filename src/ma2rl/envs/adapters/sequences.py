"""Entity rows from observations that hold Gymnasium's `Sequence` of rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ma2rl.core.images import Image
from ma2rl.envs.adapters.observation_spaces import MASK, Observed, kind_of

# The name of a sequence that is the whole observation.
ITEM = "entity"


def holds_sequences(space: Any) -> bool:
    return any(kind_of(each) == "Sequence" for each in _by_key(space).values())


class SequenceRows:
    """Row 0 holds all that is in no sequence, and each item of a sequence has a row after it.

    Each sequence has columns of its own, and a flag. A second flag marks its first item, which is
    often the agent.
    """

    def __init__(self, space: Any) -> None:
        parts, self._is_bare = _by_key(space), kind_of(space) == "Sequence"
        listed = {key: each for key, each in parts.items() if kind_of(each) == "Sequence"}
        self._own = Observed({key: each for key, each in parts.items() if key not in listed})
        self.images = tuple(each for each in self._own.parts if isinstance(each, Image))
        self.features = ["self", *_names("self", self._own)]
        self.counted = list(map(str, listed))
        self._kinds: dict[Any, tuple[int, Observed, bool]] = {}
        for key, each in listed.items():
            item = Observed(each.feature_space)
            if any(isinstance(part, Image) for part in item.parts):
                raise ValueError(f"the items of {key} hold images")
            self._kinds[key] = len(self.features), item, getattr(each, "stack", False)
            self.features += [str(key), f"{key}.first", *_names(key, item)]

    def converted(self, given: Any) -> dict[str, Any]:
        """As the contract has an observation. It raises if that does not fit the space."""
        given = {ITEM: given} if self._is_bare else given
        own = np.zeros((1, len(self.features)), np.float32)
        images = [np.zeros(each.kept_shape, each.dtype) for each in self.images]
        self._own.fill(given, own[0, 1 : 1 + self._own.width], images)
        own[0, 0], tables = 1, [own]
        for key, (start, item, stacked) in self._kinds.items():
            items = _unstacked(given[key]) if stacked else given[key]
            tables.append(table := np.zeros((len(items), len(self.features)), np.float32))
            table[:, start], table[:1, start + 1] = 1, 1
            for row, each in zip(table, items, strict=True):
                item.fill(each, row[start + 2 : start + 2 + item.width])
        rows = np.concatenate(tables)
        mask = {MASK: given[MASK]} if isinstance(given, Mapping) and MASK in given else {}
        kept = {each.name: pixels for each, pixels in zip(self.images, images, strict=True)}
        return {"entities": rows, "visible": np.ones(len(rows), bool), **mask, **kept}


def _by_key(space: Any) -> dict[Any, Any]:
    if (kind := kind_of(space)) in ("Dict", "Tuple"):
        return dict(space.items() if kind == "Dict" else enumerate(space))
    return {ITEM: space}


def _names(prefix: Any, observed: Observed) -> list[str]:
    columns = (part for part in observed.parts if isinstance(part, tuple))
    return [f"{prefix}.{name}_{index}" for name, length in columns for index in range(length)]


def _unstacked(values: Any) -> list[Any]:
    if isinstance(values, Mapping):
        parts = zip(*map(_unstacked, values.values()), strict=True)
        return [dict(zip(values, each, strict=True)) for each in parts]
    return list(zip(*map(_unstacked, values), strict=True) if isinstance(values, tuple) else values)
