"""Recurrent MAPPO (arXiv 2103.01955), on the rows laid end to end. It plays one size only."""

import itertools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ma2rl.algorithms.base import Algorithm, Presets
from ma2rl.algorithms.critics import shared_critic
from ma2rl.algorithms.flat import Percept
from ma2rl.algorithms.parts import ACTION_GAIN, log_counts
from ma2rl.algorithms.settings import RecurrentSettings
from ma2rl.core.network import ActorCritic, Memory, Network, Output
from ma2rl.core.types import Layout, Size, View
from ma2rl.nn import GRU, LayerNorm, Linear, Rng


class MAPPO(Network):
    input_norm: LayerNorm | eqx.nn.Identity
    layers: tuple[tuple[Linear, LayerNorm], ...]
    gru: GRU
    memory_norm: LayerNorm
    head: Linear
    counted: tuple[int, ...] = eqx.field(static=True)
    compact: bool = eqx.field(static=True)

    def __init__(
        self,
        layout: Layout,
        size: Size,
        settings: RecurrentSettings,
        rng: Rng,
        *,
        critic: bool = False,
    ) -> None:
        self.compact = settings.layers == "compact"
        self.counted = layout.columns(layout.counted) if self.compact else ()
        inputs, hidden = size.rows * len(layout.features) + len(self.counted), settings.hidden
        self.input_norm = eqx.nn.Identity() if self.compact else LayerNorm(inputs)
        self.layers = tuple(
            (Linear(a, b, rng=rng, gain=settings.hidden_gain), LayerNorm(b))
            for a, b in itertools.pairwise([inputs, hidden, hidden])
        )
        self.gru = GRU(hidden, settings.memory, rng=rng)
        self.memory_norm = LayerNorm(settings.memory)
        self.head = Linear(
            settings.memory + (hidden if self.compact else 0),
            1 if critic else layout.own_scores + size.targets,
            rng=rng,
            gain=1.0 if critic else ACTION_GAIN,
        )

    def blank_memory(self, rows: int) -> Memory:
        return jnp.zeros(self.gru.width)

    def encode(self, view: View) -> Float[Array, " hidden"]:
        hidden = self.input_norm(
            jnp.concatenate([view.entities.ravel(), log_counts(view, self.counted)])
        )
        for linear, norm in self.layers:
            hidden = norm(jax.nn.relu(linear(hidden)))
        return hidden

    def perceive(self, view: View, noise: Any) -> Percept:
        hidden = self.encode(view)
        return Percept(hidden, self.gru.project(hidden))

    def remember(self, percept: Percept, memory: Memory, noise: Any) -> tuple[Memory, Memory]:
        memory = self.gru.step(percept.gru_input, memory)
        return memory, memory

    def decide(self, view: View, percept: Percept, recalled: Memory, noise: Any) -> Output:
        summary = self.memory_norm(recalled)
        if self.compact:  # What is in sight need not squeeze through the GRU.
            summary = jnp.concatenate([summary, percept.hidden])
        return Output(self.head(summary))


def make_critic(layout: Layout, size: Size, settings: RecurrentSettings, rng: Rng) -> Network:
    if settings.layers == "compact":
        return shared_critic(layout, settings, rng)
    return MAPPO(layout, size, settings, rng, critic=True)


def build(layout: Layout, size: Size, settings: RecurrentSettings, rng: Rng) -> ActorCritic:
    critic = make_critic(layout, size, settings, rng)
    return ActorCritic(MAPPO(layout, size, settings, rng), critic)


# Its authors' settings for SMAC.
PUBLISHED = {
    "memory": 64,
    "hidden_gain": math.sqrt(2),
    "envs": 8,
    "minibatches": 1,
    "final_rate": 1.0,
    "value_decay": 0.99995,  # 0.99999 for each of an update's 5 minibatches
}

PRESETS: Presets = {"paper": PUBLISHED, "default": {"learning_rate": 8e-3}}

ALGORITHMS = (Algorithm("mappo", build, PRESETS, any_size=False, settings=RecurrentSettings),)
