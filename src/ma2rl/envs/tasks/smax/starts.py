"""Where the units of a SMAX battle begin."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ma2rl.envs.tasks.smax.rules import HEALTH, MAP_SIDE

CENTRE = MAP_SIDE / 2
CORNERS = MAP_SIDE * np.array([[0, 0], [0, 1], [1, 0], [1, 1]], np.float32)
SCATTER = 2.0

Positions = Float[Array, "unit 2"]


def face_to_face(key: PRNGKeyArray, allies: int, enemies: int) -> Positions:
    _, left, right = jax.random.split(key, 3)
    ours = _scattered(left, np.array([0.5 * CENTRE, CENTRE], np.float32), allies)
    return jnp.concatenate(
        [ours, _scattered(right, np.array([1.5 * CENTRE, CENTRE], np.float32), enemies)]
    )


def redrawn(key: PRNGKeyArray, allies: int, enemies: int) -> tuple[Positions, Int[Array, " unit"]]:
    """As in SMACv2: sides of the same random types, mirrored or with one around the other.

    The larger side's spare units have types of their own.
    """
    team = max(allies, enemies)
    key, for_places = jax.random.split(jax.random.split(key, 3)[0])
    coin, for_ring, for_mirror = jax.random.split(for_places, 3)
    positions = jnp.where(
        jax.random.uniform(coin) < 0.5, _surrounded(for_ring, team), _mirrored(for_mirror, team)
    )
    for_types = jax.random.split(jax.random.split(key)[1])[1]
    types = jax.random.categorical(for_types, np.zeros(len(HEALTH), np.float32), shape=(team,))
    kept = np.r_[:allies, team : team + enemies]
    return positions[kept], jnp.tile(types, 2)[kept]


def _mirrored(key: PRNGKeyArray, team: int) -> Positions:
    left_half = np.array([CENTRE, MAP_SIDE], np.float32)
    ours = jax.random.uniform(jax.random.split(key)[1], (team, 2), maxval=left_half)
    return jnp.concatenate([ours, jnp.column_stack([MAP_SIDE - ours[:, 0], ours[:, 1]])])


def _surrounded(key: PRNGKeyArray, team: int) -> Positions:
    """One side holds the centre. The other comes in groups, along the diagonals."""
    keys = jax.random.split(key, 3)
    ours_inside = jax.random.randint(keys[0], (), 0, 2) == 1

    def peel(key: PRNGKeyArray, _: None) -> tuple[PRNGKeyArray, PRNGKeyArray]:
        rest, own = jax.random.split(key)
        return rest, own

    _, peeled = jax.lax.scan(peel, keys[2 - ours_inside], length=4)
    for_inside, for_groups, for_depths, for_outside = peeled
    inside = _scattered(for_inside, CENTRE, team)
    groups = jax.random.categorical(for_groups, np.zeros(len(CORNERS), np.float32), shape=(team,))
    depths = jax.random.uniform(for_depths, (len(CORNERS), 1))
    outside = _scattered(for_outside, (depths * CENTRE + (1 - depths) * CORNERS)[groups], team)
    both = jnp.concatenate([inside, outside])
    return jnp.where(ours_inside, both, jnp.roll(both, team, axis=0))


def _scattered(key: PRNGKeyArray, around: Array | np.ndarray | float, count: int) -> Positions:
    return around + jax.random.uniform(key, (count, 2), minval=-SCATTER, maxval=SCATTER)
