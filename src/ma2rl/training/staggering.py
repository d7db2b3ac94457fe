"""Staggered starts, for long episodes (Bharthulwar et al. 2025, arXiv 2511.21011).

Episodes that begin together and run to a time limit stay in step, so each update would see one
slice of an episode, and the policy would chase it. While the first episodes last, some are
therefore abandoned between rollouts. That costs no steps: a rollout's end bootstraps anyway.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ma2rl.backend.placement import max_over_devices, own_share

# Episodes of up to this many steps are left alone.
SHORT_EPISODE = 128


def to_abandon(
    key: PRNGKeyArray,
    elapsed: Float[Array, " env"],
    since_start: Float[Array, " env"],
    horizon: int,
    copies: int,
) -> Bool[Array, " env"]:
    """After the next rollout. `copies` counts the envs of all devices.

    The nth draw takes each with the chance 1 / (n + 1), as in reservoir sampling. So their ages are
    uniform whenever the draws stop, and no time limit need be known.
    """
    first_lasts = max_over_devices(jnp.where(elapsed == since_start, elapsed, 0).max())
    draws = (first_lasts - SHORT_EPISODE) // horizon + 1
    chances = jax.random.uniform(key, (copies,)).at[0].set(1)  # One must reach the time limit.
    return (draws > 0) & (own_share(chances) * (draws + 1) < 1)
