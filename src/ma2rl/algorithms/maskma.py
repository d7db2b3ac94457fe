"""MaskMA (arXiv 2310.11846): a transformer over the last few steps' rows, taught under masks.

Each agent runs it on its own view of the rows.
"""

from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ma2rl.algorithms.base import Algorithm
from ma2rl.algorithms.critics import shared_critic
from ma2rl.algorithms.parts import ACTION_GAIN, HiddenLayer, RowEmbedding, own_action_gain
from ma2rl.algorithms.settings import MaskMASettings
from ma2rl.algorithms.tables import is_own
from ma2rl.algorithms.transformer import Block, beside, row_embedding, token_width
from ma2rl.core.network import ActorCritic, Network, Output
from ma2rl.core.types import Layout, Observation, Size, View
from ma2rl.learners.base import Batch, UpdateConfig
from ma2rl.learners.ppo import PPO
from ma2rl.nn import Linear, Rng
from ma2rl.nn.actions import Distribution
from ma2rl.nn.layers import parameter

Window = Float[Array, "row step feature+1"]
"""Each row at each of the last steps, the newest first, and whether it may be attended to."""


class MaskMA(Network):
    """Earlier steps enter each block as they were embedded. Only this step's rows are queries."""

    embed: RowEmbedding | Linear
    ages: Float[Array, "step width"]
    blocks: tuple[Block, ...]
    own_hidden: HiddenLayer
    own_logits: Linear
    pair_hidden: HiddenLayer | None
    pair_logit: Linear | None
    features: int = eqx.field(static=True)

    def __init__(self, layout: Layout, settings: MaskMASettings, rng: Rng) -> None:
        width, hidden, self.features = token_width(settings), settings.hidden, len(layout.features)
        self.embed = row_embedding(layout, settings, rng)
        self.ages = parameter(0.1 * rng.normal(size=(settings.context, width)))
        self.blocks = tuple(Block(settings, rng) for _ in range(settings.blocks))
        self.own_hidden = HiddenLayer(width, settings, rng)
        self.own_logits = Linear(hidden, layout.own_scores, rng=rng, gain=own_action_gain(settings))
        self.pair_hidden = HiddenLayer(2 * width, settings, rng) if layout.targeted else None
        self.pair_logit = Linear(hidden, 1, rng=rng, gain=ACTION_GAIN) if layout.targeted else None

    def blank_memory(self, rows: int) -> Window:
        return jnp.zeros((rows, len(self.ages) - 1, self.features + 1))

    def perceive(self, view: View, noise: Any) -> Window:
        return jnp.concatenate([view.entities, view.visible[:, None]], axis=-1)[:, None]

    def remember(self, percept: Window, memory: Window, noise: Any) -> tuple[Window, Window]:
        window = jnp.concatenate([percept, memory], axis=1)
        return window, window[:, :-1]

    def decide(self, view: View, percept: Window, recalled: Window, noise: Any) -> Output:
        window, rows = recalled.swapaxes(0, 1), recalled.shape[0]
        mask = ((window[..., -1] > 0) & view.present).ravel()
        tokens = (self.embed(window[..., :-1]) + self.ages[:, None]).reshape(mask.shape[0], -1)
        now, past = tokens[:rows], tokens[rows:]
        for block in self.blocks[:-1]:
            now, _ = block(now, jnp.concatenate([now, past]), mask)
        targeted = self.pair_hidden is not None and view.target_rows.shape != (0,)
        read = jnp.concatenate([now[:1], now[view.target_rows]]) if targeted else now[:1]
        read, weights = self.blocks[-1](read, jnp.concatenate([now, past]), mask)

        # The paper's action representation: an action on a target is scored from both tokens.
        logits = self.own_logits(self.own_hidden(read[0]))
        if targeted and self.pair_hidden and self.pair_logit:
            pairs = self.pair_logit(self.pair_hidden(beside(read[1:], read[0])))
            logits = jnp.concatenate([logits, pairs[:, 0]])
        return Output(logits, attention=weights[0].reshape(len(self.ages), rows).sum(0))


@dataclass(frozen=True)
class MaskingPPO(PPO):
    """From a simulator it learns as any other algorithm does, with no masks but its sight."""

    def policy(
        self, config: UpdateConfig, actor: Network, batch: Batch, key: PRNGKeyArray
    ) -> tuple[Distribution, Any]:
        if batch.offline:
            observation = randomly_masked(batch.inputs.observation, key)
            batch = replace(batch, inputs=replace(batch.inputs, observation=observation))
        return super().policy(config, actor, batch, key)


def randomly_masked(observation: Observation, key: PRNGKeyArray) -> Observation:
    """In place of each agent's sight, a random share of the true rows, under `time chunk`."""
    known, (share_key, row_key) = observation.unmasked().known, jax.random.split(key)
    share = jax.random.uniform(share_key, (*known.shape[1:-1], 1))
    kept = jax.random.uniform(row_key, known.shape) >= share
    return replace(observation, visible=known & (kept | is_own(kept.shape[-1])))


def build(layout: Layout, size: Size, settings: MaskMASettings, rng: Rng) -> ActorCritic:
    return ActorCritic(MaskMA(layout, settings, rng), shared_critic(layout, settings, rng))


ALGORITHMS = (Algorithm("maskma", build, settings=MaskMASettings, objective=MaskingPPO),)
