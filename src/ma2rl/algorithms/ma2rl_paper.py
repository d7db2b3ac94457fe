"""MA2RL (arXiv 2502.17046), as its paper designs it. `ma2rl.py` has the default network."""

import functools
from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ma2rl.algorithms.beliefs import Beliefs, Sightings
from ma2rl.algorithms.ma2rl import ActionDecoder
from ma2rl.algorithms.parts import ACTION_GAIN, Noise, RowEmbedding, RowVAE
from ma2rl.algorithms.settings import (
    BeliefSettings,
    TrackSettings,
)
from ma2rl.core.network import Losses, Memory, Network, Output
from ma2rl.core.types import Layout, View
from ma2rl.nn import (
    GRU,
    MLP,
    Gaussian,
    Linear,
    Rng,
    gumbel_softmax,
    masked_mean,
    multi_head_attention,
)

# Which decoder fills hidden rows: the observation VAE's (eq. 8), one of their own, or none.
Filling = Literal["reused", "separate", "none"]

# The order of a step's normal draws. Those for hidden rows come last, since their number varies.
OBSERVED_DRAW, INTEGRATED_DRAW, FIRST_ROW_DRAW = range(3)


class Percept(NamedTuple):
    rows: Float[Array, "row width"]
    observed: Gaussian
    gru_input: Float[Array, " gates"]
    sightings: Sightings | None


class Recalled(NamedTuple):
    state: Float[Array, " memory"]
    sightings: Sightings | None


class PublishedDecoder(eqx.Module):
    """Eq. 9 to 12. Every row attends to every row, and the read-out is linear."""

    query: Linear
    key: Linear
    value: Linear
    skill_query: MLP
    skill_key: Linear
    own_logits: Linear
    target_logit: Linear | None
    heads: int = eqx.field(static=True)

    def __init__(self, layout: Layout, settings: TrackSettings, rng: Rng) -> None:
        features, width = len(layout.features), settings.heads * settings.width
        gain = settings.hidden_gain
        self.heads = settings.heads
        self.query, self.key, self.value, self.skill_key = (
            Linear(features, width, rng=rng, gain=gain) for _ in range(4)
        )
        self.skill_query = MLP([settings.skills, settings.hidden, width], rng=rng, gain=gain)
        self.own_logits = Linear(2 * width, layout.own_scores, rng=rng, gain=ACTION_GAIN)
        self.target_logit = (
            Linear(2 * width, 1, rng=rng, gain=ACTION_GAIN) if layout.targeted else None
        )

    def __call__(
        self,
        view: View,
        own: Float[Array, " feature"],
        rows: Float[Array, "row feature"],
        mask: Bool[Array, " row"],
        skill: Float[Array, " skill"],
    ) -> tuple[Float[Array, " action"], Float[Array, " row"]]:
        values = self.value(rows)
        by_row, weights = multi_head_attention(  # Eq. 9
            self.query(rows), self.key(rows), values, mask, heads=self.heads
        )
        by_skill, _ = multi_head_attention(  # Eq. 10 and 11
            self.skill_query(skill)[None], self.skill_key(rows), values, mask, heads=self.heads
        )
        joined = jnp.concatenate([by_row, jnp.broadcast_to(by_skill, by_row.shape)], axis=-1)
        logits = self.own_logits(joined[0])  # Eq. 12
        if self.target_logit is not None:
            logits = jnp.concatenate([logits, self.target_logit(joined)[:, 0][view.target_rows]])
        return logits, weights[:, 0].mean(0)


class PaperMA2RL(Network):
    embed: RowEmbedding | eqx.nn.Identity
    encoder: MLP
    decoder: MLP | None
    gru: GRU
    masked_head: Linear
    skill_head: Linear
    separate_decoder: MLP | None
    beliefs: Beliefs | None
    action_decoder: ActionDecoder | PublishedDecoder
    state_vae: RowVAE | None
    filling: Filling = eqx.field(static=True)
    settings: TrackSettings = eqx.field(static=True)

    def __init__(
        self,
        layout: Layout,
        settings: TrackSettings,
        rng: Rng,
        *,
        filling: Filling,
        autoencoding: bool,
    ) -> None:
        self.filling, self.settings = filling, settings
        features, latent = len(layout.features), settings.latent
        compact = settings.layers == "compact"
        inner = [settings.width] if compact else [settings.hidden] * 2
        mlp = functools.partial(MLP, rng=rng, gain=settings.hidden_gain, normalise=not compact)

        if compact:
            # The encoder's hidden layer is the embedding that the action decoder reads too.
            self.embed = RowEmbedding(features, settings.width, rng=rng)
            self.encoder = mlp([settings.width, 2 * latent])
            self.action_decoder = ActionDecoder(layout, settings, rng)
        else:
            self.embed = eqx.nn.Identity()
            self.encoder = mlp([features, *inner, 2 * latent])
            self.action_decoder = PublishedDecoder(layout, settings, rng)
        self.gru = GRU(latent, settings.memory, rng=rng)
        self.masked_head = Linear(settings.memory, 2 * latent, rng=rng, gain=settings.hidden_gain)
        self.skill_head = Linear(latent, settings.skills, rng=rng, gain=settings.hidden_gain)

        decoder_sizes = [latent, *inner, features]
        self.decoder = mlp(decoder_sizes) if autoencoding else None
        self.state_vae = (
            RowVAE(mlp([features, *inner, 2 * latent]), mlp(decoder_sizes))
            if autoencoding
            else None
        )
        self.separate_decoder = mlp(decoder_sizes) if filling == "separate" else None
        believing = isinstance(settings, BeliefSettings) and settings.beliefs and compact
        self.beliefs = Beliefs(layout, settings, rng) if believing else None

    def blank_memory(self, rows: int) -> Memory:
        if self.beliefs is not None:
            return jnp.zeros((rows, self.beliefs.columns))
        return jnp.zeros(self.gru.width)

    def blank_noise(self, rows: int) -> Noise:
        # Decoded rows differ by their noise alone, so the compact layers decode one for them all.
        row_draws = 1 if self.settings.layers == "compact" else rows
        return Noise.zeros(
            draws=FIRST_ROW_DRAW + row_draws,
            latent=self.settings.latent,
            skills=self.settings.skills,
        )

    def perceive(self, view: View, noise: Noise) -> Percept:
        rows = self.embed(view.entities)
        observed = Gaussian.from_output(self.encoder(rows)).product(view.visible)  # Eq. 2 and 3
        sample = observed.sample(noise.normal[OBSERVED_DRAW])
        sightings = None if self.beliefs is None else self.beliefs.sighted(view)
        return Percept(rows, observed, self.gru.project(sample), sightings)

    def remember(self, percept: Percept, memory: Memory, noise: Noise) -> tuple[Recalled, Memory]:
        if self.beliefs is None or percept.sightings is None:
            state = self.gru.step(percept.gru_input, memory)  # Eq. 4
            return Recalled(state, None), state
        state, sightings = self.beliefs.unpack(memory)
        state = self.gru.step(percept.gru_input, state)
        sightings = self.beliefs.updated(sightings, percept.sightings)
        return Recalled(state, sightings), self.beliefs.pack(state, sightings)

    def decide(self, view: View, percept: Percept, recalled: Recalled, noise: Noise) -> Output:
        masked = Gaussian.from_output(self.masked_head(recalled.state))  # Eq. 4
        integrated = percept.observed.times(masked)  # Eq. 5
        skill_logits = self.skill_head(integrated.sample(noise.normal[INTEGRATED_DRAW]))
        skill = gumbel_softmax(skill_logits, noise.skill)  # Eq. 7

        rows, mask, inferred = percept.rows, view.visible, None
        decoder = {"reused": self.decoder, "separate": self.separate_decoder}.get(self.filling)
        if decoder is not None:  # Eq. 8
            decoded = decoder(masked.sample(noise.normal[FIRST_ROW_DRAW:]))
            inferred, filler = self._fill(view, recalled, decoded)
            rows, mask = jnp.where(view.visible[:, None], rows, filler), view.present

        own = self.embed(view.entities[0])
        logits, attention = self.action_decoder(view, own, rows, mask, skill)  # Eq. 9 to 12
        identified = self.beliefs is not None
        return Output(logits, skill, attention, inferred, identified, noise.having_chosen(skill))

    def _fill(
        self, view: View, recalled: Recalled, decoded: Float[Array, "draw feature"]
    ) -> tuple[Float[Array, "row feature"], Float[Array, "row width"]]:
        """A guess at every row, and the same as the action decoder reads it."""
        if self.beliefs is None or recalled.sightings is None:
            return decoded, self.embed(decoded)
        guess = self.beliefs.guess(recalled.sightings, view, decoded)
        if self.filling == "reused":  # A guess answers to the truth, and not to the policy's loss.
            guess = jax.lax.stop_gradient(guess)
        return guess.rows, self.embed(guess.rows) + self.beliefs.tags(guess)

    def statistics(self, noise: Noise) -> dict[str, Array]:
        return {"skill_use": noise.skill.chosen}

    def losses(self, view: View, truth: View, recalled: Recalled, key: PRNGKeyArray) -> Losses:
        if self.decoder is None or self.state_vae is None:
            return {}
        normal = jax.random.normal(key, (2, 1 + len(view.entities), self.settings.latent))
        normal = jax.lax.optimization_barrier(normal)  # Or XLA draws it anew for each use.
        (integrated_draw, states_draw), row_draws = normal[:, 0], normal[:, 1:]
        observation_vae = RowVAE(self.encoder, self.decoder)
        seen = observation_vae.encode(self.embed(view.entities))
        actual = self.state_vae.encode(truth.entities)

        masked = Gaussian.from_output(self.masked_head(recalled.state))
        integrated = seen.product(view.visible).times(masked).sample(integrated_draw)
        # Were both sides to learn from eq. 6, a constant would satisfy it.
        states = jax.lax.stop_gradient(actual.product(truth.present).sample(states_draw))
        losses = {
            "observation_vae": observation_vae.error(  # Eq. 2
                seen.sample(row_draws[0]), view.entities, view.visible
            ),
            "state_vae": self.state_vae.error(  # Eq. 2
                actual.sample(row_draws[1]), truth.entities, truth.present
            ),
            "kl": masked_mean(seen.kl_from_unit(), view.visible)
            + masked_mean(actual.kl_from_unit(), truth.present),
            "reconstruction": jnp.square(states - integrated).sum(),  # Eq. 6
        }
        if self.beliefs is not None and recalled.sightings is not None and self.filling == "reused":
            guess = self.beliefs.guess(recalled.sightings, view, self.decoder(masked.mean[None]))
            errors = jnp.square(guess.rows - truth.entities).sum(-1)
            losses["inference"] = masked_mean(errors, truth.known & ~view.visible)
        return losses
