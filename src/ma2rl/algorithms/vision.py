"""Any network, on a task with images. Their encodings become further columns of row 0."""

from dataclasses import replace
from typing import Any, cast

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ma2rl.algorithms.tables import is_own
from ma2rl.core.messages import Message, Speaker
from ma2rl.core.network import Belief, BeliefNetwork, Losses, Memory, Network, Output
from ma2rl.core.types import Layout, View
from ma2rl.nn import Rng
from ma2rl.nn.convolution import ImageEncoder

ENCODING_WIDTH = 64

Encoding = Float[Array, " encoding"]


def layout_with_encodings(layout: Layout) -> Layout:
    """What the network within is built for."""
    columns = (f"{x.name}, encoding {i}" for x in layout.images for i in range(ENCODING_WIDTH))
    return replace(layout, features=(*layout.features, *columns), images=())


class WithVision(BeliefNetwork):
    encoders: dict[str, ImageEncoder]
    network: Network

    def __init__(self, layout: Layout, network: Network, rng: Rng) -> None:
        self.encoders = {x.name: ImageEncoder(x, ENCODING_WIDTH, rng=rng) for x in layout.images}
        self.network = network

    def blank_memory(self, rows: int) -> Memory:
        return self.network.blank_memory(rows)

    def blank_noise(self, rows: int) -> Any:
        return self.network.blank_noise(rows)

    def message(self, memory: Memory) -> Message:
        return cast(Speaker, self.network).message(memory)

    def hear(self, memory: Memory, inbox: Message, agent: Int[Array, ""] | None) -> Memory:
        return cast(Speaker, self.network).hear(memory, inbox, agent)

    def perceive(self, view: View, noise: Any) -> tuple[Encoding, Any]:
        encoding = self._encoding(view)
        return encoding, self.network.perceive(_widened(view, encoding), noise)

    def pool(self, percepts: Any, alive: Bool[Array, " agent"]) -> Any:
        return percepts[0], self.network.pool(percepts[1], alive)

    def remember(self, percept: Any, memory: Memory, noise: Any) -> tuple[Any, Memory]:
        return self.network.remember(percept[1], memory, noise)

    def decide(self, view: View, percept: Any, recalled: Any, noise: Any) -> Output:
        output = self.network.decide(_widened(view, percept[0]), percept[1], recalled, noise)
        return _narrowed(output, view)

    def after_action(self, memory: Memory, action: Array) -> Memory:
        return self.network.after_action(memory, action)

    def losses(self, view: View, truth: View, recalled: Any, key: PRNGKeyArray) -> Losses:
        encoding = self._encoding(view)
        view, truth = _widened(view, encoding), _widened(truth, encoding)
        return self.network.losses(view, truth, recalled, key)

    def statistics(self, noise: Any) -> dict[str, Array]:
        return self.network.statistics(noise)

    @property
    def filter_weights(self) -> Any:
        return self.network.filter_weights if isinstance(self.network, BeliefNetwork) else None

    def filter(self, view: View, memory: Memory) -> tuple[Belief, Memory]:
        if not isinstance(self.network, BeliefNetwork):
            return Belief(None, None), memory
        return self.network.filter(_widened(view, self._encoding(view)), memory)

    def filter_losses(self, prior: Any, truth: View) -> Losses:
        assert isinstance(self.network, BeliefNetwork)
        return self.network.filter_losses(prior, _widened(truth, self._encoding(truth)))

    def __call__(self, view: View, memory: Memory, noise: Any) -> tuple[Output, Memory]:
        output, memory = self.network(_widened(view, self._encoding(view)), memory, noise)
        return _narrowed(output, view), memory

    def _encoding(self, view: View) -> Encoding:
        by_name = sorted(self.encoders.items())
        return jnp.concatenate([encoder(view.images[name]) for name, encoder in by_name])


def _widened(view: View, encoding: Encoding) -> View:
    columns = jnp.where(is_own(view.visible.shape[0])[:, None], encoding, 0.0)
    return replace(view, entities=jnp.concatenate([view.entities, columns], axis=-1), images={})


def _narrowed(output: Output, view: View) -> Output:
    if output.inferred is None:
        return output
    return replace(output, inferred=output.inferred[:, : view.entities.shape[-1]])
