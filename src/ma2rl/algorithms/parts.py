"""Parts that several algorithms share."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ma2rl.algorithms.settings import LayerSettings, VAESettings
from ma2rl.core.network import Choice
from ma2rl.core.types import View
from ma2rl.nn import MLP, Gaussian, Linear, Rng, attend, masked_mean, standardised

# A near-uniform policy at the start.
ACTION_GAIN = 0.01


class Noise(eqx.Module):
    """One step's draws, in a network with Gaussian latents and a skill."""

    normal: Float[Array, "*batch draw latent"]
    skill: Choice

    @staticmethod
    def zeros(*, draws: int, latent: int, skills: int) -> "Noise":
        return Noise(jnp.zeros((draws, latent)), Choice.among(skills))

    def having_chosen(self, skill: Float[Array, " skill"]) -> "Noise":
        return Noise(self.normal, Choice(self.skill.gumbel, skill))


def own_action_gain(settings: LayerSettings) -> float:
    """From a uniform policy, agents that share weights get no gradient towards differing."""
    return 1.0 if settings.hidden_norm else ACTION_GAIN


class HiddenLayer(Linear):
    """An actor's last. While rewards teach nothing, Adam kills every plain ReLU in it, for good."""

    normalised: bool = eqx.field(static=True)

    def __init__(self, inputs: int, settings: LayerSettings, rng: Rng) -> None:
        super().__init__(inputs, settings.hidden, rng=rng, gain=settings.hidden_gain)
        self.normalised = settings.hidden_norm

    def __call__(self, x: Float[Array, "*batch input"]) -> Float[Array, "*batch hidden"]:
        x = super().__call__(x)
        return jax.nn.relu(standardised(x) if self.normalised else x)


class RowEmbedding(eqx.Module):
    layer: Linear

    def __init__(self, features: int, width: int, *, rng: Rng) -> None:
        self.layer = Linear(features, width, rng=rng, gain=2.0)

    def __call__(self, rows: Float[Array, "*row feature"]) -> Float[Array, "*row width"]:
        return jax.nn.relu(self.layer(rows))


def log_counts(view: View, columns: tuple[int, ...]) -> Float[Array, " counted"]:
    """How many rows of each counted kind the view holds, on a scale that suits any team size."""
    if not columns:
        return jnp.zeros(0)
    # A user's flag may be -1 where it does not hold.
    totals = jnp.maximum(jnp.stack([view.entities[:, column].sum() for column in columns]), 0)
    return jnp.log1p(totals if view.beyond is None else totals + view.beyond[:-1])


class FurtherRound(eqx.Module):
    """Attention whose queries know what earlier rounds read, so it relates one row to another."""

    query: Linear
    update: Linear

    def __init__(self, settings: LayerSettings, rng: Rng) -> None:
        joined, hidden = settings.heads * settings.width, settings.hidden
        self.query = Linear(hidden, joined, rng=rng)
        self.update = Linear(hidden + joined, hidden, rng=rng)

    def __call__(
        self,
        hidden: Float[Array, " hidden"],
        rows: Float[Array, "row width"],
        mask: Bool[Array, " row"],
        log_prior: Float[Array, " row"] | None = None,
    ) -> Float[Array, " hidden"]:
        pooled, _ = attend(self.query(hidden).reshape(-1, rows.shape[-1]), rows, mask, log_prior)
        return hidden + jax.nn.relu(self.update(jnp.concatenate([hidden, pooled.ravel()])))


def further_rounds(settings: LayerSettings, rng: Rng) -> tuple[FurtherRound, ...]:
    return tuple(FurtherRound(settings, rng) for _ in range(settings.rounds - 1))


class RowVAE(eqx.Module):
    """Eq. 2: each row to a Gaussian and back."""

    encoder: MLP
    decoder: MLP

    def encode(self, rows: Float[Array, "row input"]) -> Gaussian:
        return Gaussian.from_output(self.encoder(rows))

    def error(
        self,
        latents: Float[Array, "row latent"],
        rows: Float[Array, "row feature"],
        mask: Bool[Array, " row"],
    ) -> Float[Array, ""]:
        """Squared error, summed over features and averaged over the rows in `mask`."""
        return masked_mean(jnp.square(self.decoder(latents) - rows).sum(-1), mask)


def vae_weights(settings: VAESettings) -> dict[str, float]:
    vae = settings.vae_weight
    return {"observation_vae": vae, "state_vae": vae, "kl": settings.kl_weight}


def vae_steps(settings: VAESettings) -> int:
    return settings.autoencoder_steps
