"""Self-play's opponents: an even sample of a run's earlier policies, kept by reservoir sampling."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from ma2rl.core.trees import stack, take
from ma2rl.play.acting import Actor

POOL_SIZE = 16
# The newest policy is the strongest test. The rest keep a team from forgetting old tactics.
NEWEST_SHARE = 0.5


def initial_pool(actor: Actor) -> Actor:
    """Its members lie under a first axis."""
    return stack([actor] * POOL_SIZE)


def next_opponent(
    pool: Actor, newest: Actor, updates: Int[Array, ""], key: PRNGKeyArray
) -> tuple[Actor, Actor]:
    """The pool once `newest` has had its chance to join, and the opponent for one rollout."""
    joins, plays, which = jax.random.uniform(key, (3,))
    place = jnp.where(updates < POOL_SIZE, updates, jnp.int32(joins * (updates + 1)))
    pool = jax.tree.map(lambda all_, new: all_.at[place].set(new, mode="drop"), pool, newest)
    member = take(pool, jnp.int32(which * jnp.minimum(updates + 1, POOL_SIZE)))
    return pool, jax.tree.map(lambda *x: jnp.where(plays < NEWEST_SHARE, *x), newest, member)
