"""The running scale of returns, so that the critic always fits values of order one."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ma2rl.nn.layers import parameter

MIN_VARIANCE = 0.01


class Normaliser(eqx.Module):
    """Moving moments, weighted as a bias-corrected exponential average."""

    mean: Float[Array, ""]
    variance: Float[Array, ""]
    weight: Float[Array, ""]

    @staticmethod
    def fresh(mean: float = 0.0) -> "Normaliser":
        return Normaliser(*(parameter(np.array(value)).reshape(()) for value in (mean, 1, 0)))

    @property
    def deviation(self) -> Float[Array, ""]:
        return jnp.sqrt(jnp.maximum(self.variance, MIN_VARIANCE))

    def normalise(self, values: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
        return (values - self.mean) / self.deviation

    def restore(self, values: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
        return values * self.deviation + self.mean

    def updated(
        self, mean: Float[Array, ""], variance: Float[Array, ""], decay: float
    ) -> "Normaliser":
        weight = decay * self.weight + 1
        share, shift = 1 / weight, mean - self.mean
        pooled = (1 - share) * (self.variance + share * shift**2) + share * variance
        return Normaliser(self.mean + share * shift, pooled, weight)
