"""ASN (arXiv 1907.11461) in its form for any team size, which the MA2RL paper calls ASN_G.

The agent's own row attends to all rows, which gives a context. The context yields the agent's own
actions, and its product with a target's embedding yields the action on that target.
"""

from typing import Any

import equinox as eqx
import jax.numpy as jnp

from ma2rl.algorithms.base import Algorithm, Presets
from ma2rl.algorithms.critics import shared_critic
from ma2rl.algorithms.parts import (
    ACTION_GAIN,
    HiddenLayer,
    RowEmbedding,
    log_counts,
    own_action_gain,
)
from ma2rl.algorithms.settings import LayerSettings
from ma2rl.algorithms.transformer import (
    Head,
    PublishedAttention,
    PublishedValueHead,
    make_head,
    token_width,
)
from ma2rl.core.network import ActorCritic, Network, Output
from ma2rl.core.types import Layout, Size, View
from ma2rl.nn import Linear, Rng, attend


class CompactASN(Network):
    """The context is a hidden layer, and a target's logit a dot product, as in the first ASN."""

    embed: RowEmbedding
    query: Linear
    context: HiddenLayer
    own_logits: Linear
    embed_target: RowEmbedding | None
    target_query: Linear | None
    counted: tuple[int, ...] = eqx.field(static=True)
    unit: float | None = eqx.field(static=True)
    """If its scores are utilities and not logits: what they are multiplied by."""

    def __init__(
        self, layout: Layout, settings: LayerSettings, rng: Rng, *, unit: float | None = None
    ) -> None:
        features, gain = len(layout.features), settings.hidden_gain
        width, heads, hidden = settings.width, settings.heads, settings.hidden
        self.counted, self.unit = layout.columns(layout.counted), unit
        self.embed = RowEmbedding(features, width, rng=rng)
        self.query = Linear(width, heads * width, rng=rng, gain=gain)
        self.context = HiddenLayer((1 + heads) * width + len(self.counted), settings, rng)
        self.own_logits = Linear(
            hidden,
            layout.own_scores,
            rng=rng,
            gain=ACTION_GAIN if unit else own_action_gain(settings),
        )
        self.embed_target = RowEmbedding(features, width, rng=rng) if layout.targeted else None
        self.target_query = (
            Linear(hidden, width, rng=rng, gain=ACTION_GAIN) if layout.targeted else None
        )

    def decide(self, view: View, percept: Any, recalled: Any, noise: Any) -> Output:
        own = self.embed(view.entities[0])
        queries = self.query(own).reshape(-1, len(own))
        pooled, weights = attend(queries, self.embed(view.entities), view.visible)
        summary = jnp.concatenate([own, pooled.ravel(), log_counts(view, self.counted)])
        context = self.context(summary)
        logits = self.own_logits(context)
        if self.embed_target is not None and self.target_query is not None:
            targets = self.embed_target(view.entities[view.target_rows])
            logits = jnp.concatenate([logits, targets @ self.target_query(context)])
        return Output(self.unit * logits if self.unit else logits, attention=weights.mean(0))


class PublishedASN(Network):
    """It has no activation, normalisation or residual."""

    embed: Linear
    attention: PublishedAttention
    embed_target: Linear | None
    head: Head

    def __init__(
        self, layout: Layout, settings: LayerSettings, rng: Rng, *, critic: bool = False
    ) -> None:
        features, width, gain = len(layout.features), token_width(settings), settings.hidden_gain
        self.embed = Linear(features, width, rng=rng, gain=gain)
        self.attention = PublishedAttention(settings, rng)
        self.embed_target = Linear(features, width, rng=rng, gain=gain) if layout.targeted else None
        self.head = make_head(width, layout, settings, rng, critic=critic)

    def decide(self, view: View, percept: Any, recalled: Any, noise: Any) -> Output:
        rows = self.embed(view.entities)
        context, weights = self.attention(rows[:1], rows, view.present)
        tokens = context
        if self.embed_target is not None:
            products = self.embed_target(view.entities[view.target_rows]) * context
            tokens = jnp.concatenate([context, products])
        if isinstance(self.head, PublishedValueHead):
            # Targets that are only padding point at row 0.
            real = jnp.concatenate([jnp.ones(1, bool), view.target_rows > 0])
            return Output(self.head.of_mean(tokens, real))
        return Output(self.head(view, tokens), attention=weights[0])


def build(layout: Layout, size: Size, settings: LayerSettings, rng: Rng) -> ActorCritic:
    if settings.layers == "compact":
        critic = shared_critic(layout, settings, rng)
        return ActorCritic(CompactASN(layout, settings, rng), critic)
    return ActorCritic(
        PublishedASN(layout, settings, rng), PublishedASN(layout, settings, rng, critic=True)
    )


PUBLISHED = {"envs": 16, "chunk": 1}  # Without memory, single steps are shuffled.

PRESETS: Presets = {"paper": PUBLISHED}

ALGORITHMS = (Algorithm("asn", build, PRESETS),)
