"""MA2RL's attentive action decoder (eq. 9 to 12): as printed, and as we recommend it."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ma2rl.algorithms.parts import (
    ACTION_GAIN,
    FurtherRound,
    HiddenLayer,
    further_rounds,
    log_counts,
    own_action_gain,
)
from ma2rl.algorithms.settings import NoMAESettings
from ma2rl.core.types import Layout, View
from ma2rl.nn import MLP, Linear, Rng, attend, multi_head_attention

LogitsAndAttention = tuple[Float[Array, " action"], Float[Array, " row"]]


class CompactDecoder(eqx.Module):
    """The own row and the skill are the only queries, so the cost is linear in rows."""

    own_query: Linear
    skill_query: Linear
    hidden: HiddenLayer
    further_rounds: tuple[FurtherRound, ...]
    own_logits: Linear
    target_query: Linear | None
    counted: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, layout: Layout, settings: NoMAESettings, rng: Rng, *, past: int = 0) -> None:
        width, heads, hidden = settings.width, settings.heads, settings.hidden
        self.counted = layout.columns(layout.counted)
        gain = settings.hidden_gain
        self.own_query = Linear(width, heads * width, rng=rng, gain=gain)
        self.skill_query = Linear(settings.skills, width, rng=rng, gain=gain)
        inputs = (heads + 2) * width + len(self.counted) + past
        self.hidden = HiddenLayer(inputs, settings, rng)
        self.further_rounds = further_rounds(settings, rng)
        self.own_logits = Linear(hidden, layout.own_scores, rng=rng, gain=own_action_gain(settings))
        self.target_query = (
            Linear(hidden, width, rng=rng, gain=ACTION_GAIN) if layout.targeted else None
        )

    def __call__(
        self,
        view: View,
        own: Float[Array, " width"],
        rows: Float[Array, "row width"],
        mask: Bool[Array, " row"],
        skill: Float[Array, " skill"],
        past: Float[Array, " past"] | None = None,
        log_prior: Float[Array, " row"] | None = None,
    ) -> LogitsAndAttention:
        # Eq. 9 for the own row, and eq. 10 and 11 as one more head.
        queries = jnp.concatenate([self.own_query(own), self.skill_query(skill)])
        pooled, weights = attend(queries.reshape(-1, len(own)), rows, mask, log_prior)
        # Eq. 12, with a hidden layer. A dot product lets the skill choose among targets.
        summary = [own, pooled.ravel(), log_counts(view, self.counted)]
        hidden = self.hidden(jnp.concatenate(summary if past is None else [*summary, past]))
        for further_round in self.further_rounds:
            hidden = further_round(hidden, rows, mask, log_prior)
        logits = self.own_logits(hidden)
        if self.target_query is not None:
            row_logits = rows @ self.target_query(hidden)
            logits = jnp.concatenate([logits, row_logits[view.target_rows]])
        return logits, weights.mean(0)


class PublishedDecoder(eqx.Module):
    """Every row attends to every row, and the read-out is linear."""

    query: Linear
    key: Linear
    value: Linear
    skill_query: MLP
    skill_key: Linear
    own_logits: Linear
    target_logit: Linear | None
    heads: int = eqx.field(static=True)

    def __init__(self, layout: Layout, settings: NoMAESettings, rng: Rng) -> None:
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
    ) -> LogitsAndAttention:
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
