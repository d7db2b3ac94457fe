"""Junctions of different shapes, in one array."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike


def padded(parts: Iterable[ArrayLike]) -> np.ndarray:
    """Stacked, with zeros after each along every axis."""
    arrays = list(map(np.asarray, parts))
    shape = np.max([each.shape for each in arrays], axis=0)
    kind = np.result_type(*{each.dtype for each in arrays if each.size} or {np.dtype(int)})
    return np.stack([grown(each.astype(kind), shape) for each in arrays])


def grown(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """With zeros after it. `np.pad` would add a tenth to a step."""
    whole = np.zeros(shape, array.dtype)
    whole[*map(slice, array.shape)] = array
    return whole
