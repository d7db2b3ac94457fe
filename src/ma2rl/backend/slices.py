"""A CPU works through a large batch in slices, whose activations stay in its cache."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax

from ma2rl.backend import runtime
from ma2rl.core.trees import merge_axes

SLICE_ROWS = 2**13
# So many numbers of an image take about as much of the cache as a row does.
NUMBERS_PER_ROW = 128


def image_rows(images: Mapping[str, Any], batch_axes: int) -> int:
    """As how many rows the images under those axes count."""
    return sum(math.prod(each.shape[batch_axes:]) for each in images.values()) // NUMBERS_PER_ROW


def slice_count(items: int, rows_each: int) -> int:
    """The fewest equal slices of `items` that each keep to `SLICE_ROWS`, or hold one item."""
    if not runtime.on_cpu():
        return 1
    most = max(1, SLICE_ROWS // rows_each)
    return items // max(size for size in range(1, most + 1) if items % size == 0)


def in_slices(function: Callable[..., Any], items: int, rows_each: int) -> Callable[..., Any]:
    """`function` must treat the `items` along every array's first axis independently."""
    count = slice_count(items, rows_each)
    if count == 1 or items * rows_each < count * SLICE_ROWS // 8:  # As with a prime number
        return function

    def sliced(*arguments: Any) -> Any:
        cut = jax.tree.map(lambda x: x.reshape(count, items // count, *x.shape[1:]), arguments)
        return merge_axes(jax.lax.map(lambda each: function(*each), cut), 0)

    return sliced
