"""What a rollout goes on to show of each row, for losses that ask whether its entity is gone."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from ma2rl.core.types import Hindsight


def hindsight(known: Bool[Array, "time *batch row"], last: Bool[Array, "time *batch"]) -> Hindsight:
    """`last` marks the steps after which an agent's record of its episode ends."""

    def step(later: Hindsight, inputs: tuple[Array, Array]) -> tuple[Hindsight, Hindsight]:
        known, goes_on = inputs
        wait = jnp.where(known, 0.0, 1 + goes_on * later.wait)
        now = Hindsight(wait, known | (goes_on & later.found))
        return now, now

    beyond = Hindsight(jnp.zeros(known.shape[1:]), jnp.zeros_like(known[0]))
    return jax.lax.scan(step, beyond, (known, ~last[..., None]), reverse=True)[1]
