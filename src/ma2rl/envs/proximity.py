"""Exact neighbour searches in the plane, in fixed shapes and about linear time.

Many points are packed into tiles (sort-tile-recursive, Leutenegger et al. 1997). Each tile of
queries visits the tiles of points in order of distance, until the rest are too far to matter.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ma2rl.core.trees import merge_axes, take

# Up to this many of either, it is quicker to compare all pairs.
FEW_POINTS, FEW_QUERIES = 768, 128
TILE = 32
TILES_A_ROUND = 12
# Where points lie that are not there. Its square is finite.
AWAY = 1e15

Points = Float[Array, "point 2"]
Queries = Float[Array, "query 2"]
Found = TypeVar("Found")


def nearest(
    queries: Queries, points: Points, there: Bool[Array, " point"] | Any, count: int
) -> tuple[Float[Array, "query count"], Int[Array, "query count"]]:
    """The distances and numbers of the nearest points that are `there`. Any more are infinite."""

    def merged(best: tuple[Array, Array], offsets: Array, numbers: Array) -> tuple[Array, Array]:
        squares = jnp.concatenate([best[0], -jnp.square(offsets).sum(-1)], axis=-1)
        squares, places = jax.lax.top_k(squares, count)
        earlier = jnp.take_along_axis(best[1], places, axis=-1, mode="clip")
        return squares, jnp.where(places < count, earlier, numbers[places - count])

    start = jnp.full(count, -jnp.inf), jnp.zeros(count, int)
    squares, numbers = _fold(queries, points, there, merged, start, lambda x: jnp.sqrt(-x[0][-1]))
    distances = jnp.sqrt(-squares)
    return jnp.where(distances < AWAY / 2, distances, jnp.inf), numbers


def sum_within(
    queries: Queries,
    points: Points,
    there: Bool[Array, " point"] | Any,
    reach: float,
    term: Callable[[Points], Any],
) -> Any:
    """For each query, the sum of a `term` of the points' offsets. Beyond `reach` it must be 0."""

    def added(total: Any, offsets: Array, numbers: Array) -> Any:
        return jax.tree.map(lambda old, new: old + new.sum(0), total, term(offsets))

    start = jax.tree.map(lambda x: jnp.zeros(x.shape[1:]), jax.eval_shape(term, points))
    return _fold(queries, points, there, added, start, lambda _: jnp.asarray(reach))


def _fold(
    queries: Queries,
    points: Points,
    there: Any,
    visit: Callable[[Found, Points, Int[Array, " point"]], Found],
    start: Found,
    reach: Callable[[Found], Array],
) -> Found:
    """Each query visits every point within its `reach` once, and may visit others."""
    points = jnp.where(there[:, None], points, AWAY)

    def visit_all(found: Found, queries: Queries, numbers: Array) -> Found:
        places = points.at[numbers].get(mode="fill", fill_value=AWAY)
        return jax.vmap(lambda own, query: visit(own, places - query, numbers))(found, queries)

    found = jax.tree.map(lambda x: jax.lax.broadcast(x, [len(queries)]), start)
    if len(points) <= FEW_POINTS or len(queries) <= FEW_QUERIES:
        return visit_all(found, queries, jnp.arange(len(points)))

    askers, tiles = _tiles(queries), _tiles(points)
    ours, theirs = _boxes(queries, askers), _boxes(points, tiles)
    apart = jnp.maximum(ours[0][:, None] - theirs[1], theirs[0] - ours[1][:, None]).clip(0)
    gaps = jnp.linalg.norm(apart, axis=-1)
    tiled = queries.at[askers].get(mode="clip")

    def unfinished(state: tuple[Found, Array]) -> Array:
        needed = jnp.where(askers < len(queries), jax.vmap(jax.vmap(reach))(state[0]), 0.0)
        return (state[1].min(1) < jnp.minimum(needed.max(1), AWAY / 2)).any()

    def one_round(state: tuple[Found, Array]) -> tuple[Found, Array]:
        found, gaps = state
        nearness, chosen = jax.lax.top_k(-gaps, TILES_A_ROUND)
        numbers = jnp.where(jnp.isfinite(nearness)[..., None], tiles[chosen], len(points))
        found = jax.vmap(visit_all)(found, tiled, merge_axes(numbers, 1))
        return found, jnp.put_along_axis(gaps, chosen, jnp.inf, axis=1, inplace=False)

    found, _ = jax.lax.while_loop(unfinished, one_round, (take(found, askers), gaps))
    return take(merge_axes(found, 0), jnp.argsort(askers.ravel())[: len(queries)])


def _tiles(points: Points) -> Int[Array, "tile member"]:
    """Numbers past the last point are padding."""
    strips = math.ceil(math.sqrt(len(points) / TILE))
    length = TILE * math.ceil(len(points) / strips / TILE)
    x, y = jnp.pad(points, [(0, strips * length - len(points)), (0, 0)], constant_values=jnp.inf).T
    by_x = jnp.argsort(x).reshape(strips, length)
    return jnp.take_along_axis(by_x, jnp.argsort(y[by_x]), axis=1).reshape(-1, TILE)


def _boxes(points: Points, tiles: Int[Array, "tile member"]) -> tuple[Array, Array]:
    """Each tile's lowest and highest corner. An empty one is infinitely far from all."""
    places = points.at[tiles].get(mode="fill", fill_value=AWAY)
    real = places < AWAY
    return places.min(1, where=real, initial=jnp.inf), places.max(1, where=real, initial=-jnp.inf)
