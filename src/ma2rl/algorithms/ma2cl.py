"""MA2CL (arXiv 2306.02006): MAPPO, whose encoder also learns to restore a masked agent.

One agent's view and action are swapped for those of the step before. From the whole team's
encodings a transformer must then pick that agent's true encoding out of the batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ma2rl.algorithms.base import Algorithm
from ma2rl.algorithms.mappo import MAPPO, PRESETS, make_critic
from ma2rl.algorithms.settings import RecurrentSettings
from ma2rl.algorithms.transformer import Block, token_width
from ma2rl.core.network import ActorCritic
from ma2rl.core.spaces import code_length
from ma2rl.core.trees import over
from ma2rl.core.types import Layout, Size, View
from ma2rl.learners.base import Batch, Experience, Metrics, UpdateConfig
from ma2rl.learners.ppo import PPO, OnPolicyState
from ma2rl.learners.settings import ContrastSettings
from ma2rl.learners.sgd import Loss
from ma2rl.nn import MLP, Linear, Rng, legal_log_softmax, masked_mean

Tokens = Float[Array, "time chunk agent width"]


class MA2CL(MAPPO):
    """It acts as MAPPO does. The further parts are for training alone."""

    projector: MLP
    embed_action: Linear
    reconstructor: Block
    similarity: Linear
    target: tuple
    """A slow copy of the encoder and the projector."""

    def __init__(self, layout: Layout, size: Size, settings: RecurrentSettings, rng: Rng) -> None:
        super().__init__(layout, size, settings, rng)
        width, space = token_width(settings), layout.action_space
        self.projector = MLP([settings.hidden, settings.hidden, width], rng=rng)
        codes = code_length(space) if space else 0
        self.embed_action = Linear(codes or layout.own_scores + size.targets, width, rng=rng)
        self.reconstructor = Block(settings, rng)
        self.similarity = Linear(width, width, rng=rng, gain=width**-0.5)
        self.target = jax.tree.map(np.copy, _online(self))

    def contrast(self, views: View, batch: Batch, key: PRNGKeyArray) -> Float[Array, ""]:
        """InfoNCE. Every other step of a living agent in `batch` is a negative."""
        alive = batch.inputs.alive
        steps, chunks, agents = alive[1:].shape
        chosen = jax.random.randint(key, (steps, chunks), 0, agents)
        masked = chosen[..., None] == np.arange(agents)

        tokens = self._projected(views) + self._embedded(batch.decision.action)
        tokens = jnp.where(masked[..., None], tokens[:-1], tokens[1:])
        tokens += _sinusoids(agents, tokens.shape[-1])
        queries = (masked[..., None] * tokens).sum(2, keepdims=True)
        restored, _ = over(2, self.reconstructor)(queries, tokens, alive[1:])

        slow = eqx.tree_at(_online, self, jax.lax.stop_gradient(self.target))
        scored = (masked & alive[1:] & ~batch.forget[:-1]).any(-1)
        return info_nce(
            self.similarity(restored).reshape(steps * chunks, -1),
            slow._projected(views)[1:].reshape(masked.size, -1),
            answers=chosen.ravel() + agents * np.arange(chosen.size),
            asked=scored.ravel(),
            offered=alive[1:].ravel(),
        )

    def _projected(self, views: View) -> Tokens:
        return self.projector(over(3, self.encode)(views))

    def _embedded(self, actions: Array) -> Tokens:
        if jnp.issubdtype(actions.dtype, jnp.integer):
            actions = jax.nn.one_hot(actions, len(self.embed_action.weight))
        return self.embed_action(actions)


def info_nce(
    queries: Float[Array, "query width"],
    keys: Float[Array, "key width"],
    *,
    answers: Int[Array, " query"],
    asked: Bool[Array, " query"],
    offered: Bool[Array, " key"],
) -> Float[Array, ""]:
    """The cross-entropy of finding each query's answer among the keys on offer."""
    chances = legal_log_softmax(queries @ keys.T, offered[None])
    return -masked_mean(chances[np.arange(len(answers)), answers], asked)


def next_target(actor: MA2CL, rate: float, gradient_steps: int) -> optax.Params:
    """As if it had followed the encoder at each of so many steps."""
    return optax.incremental_update(_online(actor), actor.target, 1 - (1 - rate) ** gradient_steps)


def _online(actor: MA2CL) -> tuple:
    return actor.input_norm, actor.layers, actor.projector


def _sinusoids(count: int, width: int) -> Float[np.ndarray, "count width"]:
    rates = 1e-4 ** (np.arange(width) // 2 * 2 / width)
    return np.sin(np.outer(np.arange(count), rates) + np.arange(width) % 2 * np.pi / 2)


@dataclass(frozen=True)
class ContrastivePPO(ContrastSettings, PPO):
    encodes_images = False

    def update(
        self,
        config: UpdateConfig,
        state: OnPolicyState,
        experience: Sequence[Experience],
        steps: Float[Array, ""],
        key: PRNGKeyArray,
    ) -> tuple[OnPolicyState, Metrics]:
        state, metrics = super().update(config, state, experience, steps, key)
        actor, settings = state.networks.actor, config.settings
        assert isinstance(actor, MA2CL)
        target = next_target(actor, self.target_rate, settings.epochs * settings.minibatches)
        return eqx.tree_at(lambda each: each.networks.actor.target, state, target), metrics

    def loss(
        self, config: UpdateConfig, networks: ActorCritic, batch: Batch, key: PRNGKeyArray
    ) -> Loss:
        loss, metrics = super().loss(config, networks, batch, key)
        assert isinstance(networks.actor, MA2CL)
        if len(batch.done) > 1 and not batch.offline:  # A chunk of one step has no step before.
            metrics["contrast_loss"] = networks.actor.contrast(batch.inputs.masked, batch, key)
            loss += self.contrast_weight * metrics["contrast_loss"]
        return loss, metrics


def build(layout: Layout, size: Size, settings: RecurrentSettings, rng: Rng) -> ActorCritic:
    critic = make_critic(layout, size, settings, rng)
    return ActorCritic(MA2CL(layout, size, settings, rng), critic)


ALGORITHMS = (
    Algorithm(
        "ma2cl",
        build,
        PRESETS,
        any_size=False,
        settings=RecurrentSettings,
        objective=ContrastivePPO,
    ),
)
