"""A trained network as a `Player`."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ma2rl.core.agent_ids import with_ids
from ma2rl.core.columns import as_read
from ma2rl.core.messages import Channel, exchanged, shares_tracks, slot_count, with_entity_ids
from ma2rl.core.neighbours import in_reach, size_as_read
from ma2rl.core.network import Choice, Memory, Network, Output
from ma2rl.core.players import Move, Player
from ma2rl.core.trees import zero_where
from ma2rl.core.types import Decision, Layout, Observation, Size, View
from ma2rl.nn import Scaling, scaled
from ma2rl.nn.actions import Distribution, distribution, epsilon_greedy, perturbed
from ma2rl.play.routing import links_of


class Draws(eqx.Module):
    """Zeros make a team act greedily."""

    noise: Any
    action: Float[Array, "agent score"]
    perturbation: Float[Array, "agent score"] | None = None
    """Added to the logits, to explore."""
    lost: Bool[Array, "agent slot"] | None = None
    """The messages that the channel drops."""

    @property
    def counts(self) -> tuple[int, int]:
        """Of one agent's normal draws, and of its Gumbel draws."""
        normals, gumbels = self._by_kind()
        return sum(map(_count, normals)), sum(map(_count, gumbels))

    def filled(
        self, normal: Float[Array, "agent draw"], gumbel: Float[Array, "agent draw"]
    ) -> "Draws":
        """From one array of each kind, so that a generator is called once for all."""

        def cut(flat: Array, arrays: list[Array]) -> Iterator[Array]:
            spans = itertools.pairwise(itertools.accumulate(map(_count, arrays), initial=0))
            for array, (start, stop) in zip(arrays, spans, strict=True):
                yield flat[:, start:stop].reshape(array.shape)

        normals, gumbels = map(cut, (normal, gumbel), self._by_kind())
        noise = jax.tree.map(
            lambda part: Choice(next(gumbels), part.chosen) if _is_choice(part) else next(normals),
            self.noise,
            is_leaf=_is_choice,
        )
        return Draws(noise, next(gumbels))

    def _by_kind(self) -> tuple[list[Array], list[Array]]:
        parts = jax.tree.leaves(self.noise, _is_choice)
        choices = [part.gumbel for part in parts if _is_choice(part)]
        return [part for part in parts if not _is_choice(part)], [*choices, self.action]


class Actor(Player):
    """A network that takes a task's raw rows, and acts in the task's action space."""

    network: Network
    scaling: Scaling | None
    layout: Layout = eqx.field(static=True)
    sample: bool = eqx.field(static=True, default=False)
    exploration: Float[Array, ""] | None = None
    """The chance of a random action, if the scores are values and not a policy."""
    reads_ids: bool = eqx.field(static=True, default=False)
    squashed: bool = eqx.field(static=True, default=False)
    """Whether a tanh keeps real actions within their bounds, in place of a clip."""
    most_rows: int = eqx.field(static=True, default=0)
    channel: Channel | None = eqx.field(static=True, default=None)

    @property
    def neighbours(self) -> int:
        return self.most_rows

    def read(
        self, observation: Observation, ids: Int[Array, " agent"] | None = None
    ) -> Observation:
        if shares_tracks(self.channel):
            observation = with_entity_ids(observation, self.layout, self.neighbours, ids)
        return in_reach(observation, self.layout, self.neighbours)

    def blank_memory(self, size: Size) -> Memory:
        rows = size_as_read(size, self.neighbours).rows
        return _for_each(size.agents, self.network.blank_memory(rows))

    def draw(self, key: PRNGKeyArray, size: Size) -> Draws:
        draws = self.blank_draws(size)
        if self.sample:
            normals, gumbels = ((size.agents, count) for count in draws.counts)
            normal_key, gumbel_key = jax.random.split(key)
            draws = draws.filled(
                jax.random.normal(normal_key, normals), jax.random.gumbel(gumbel_key, gumbels)
            )
        if not (self.channel and self.channel.loss):
            return draws
        shape = size.agents, slot_count(size.agents)
        lost = jax.random.uniform(jax.random.fold_in(key, 2), shape) < self.channel.loss
        return dataclasses.replace(draws, lost=lost)

    def blank_draws(self, size: Size) -> Draws:
        noise = _for_each(size.agents, self.network.blank_noise(size.rows))
        return Draws(noise, jnp.zeros((size.agents, self.layout.own_scores + size.targets)))

    def __call__(
        self,
        observation: Observation,
        memory: Memory,
        draws: Draws,
        recorded: Array | None = None,
        ids: Int[Array, " agent"] | None = None,
    ) -> Move:
        """Every agent acts on its masked view, or as `recorded`. One that is not alive forgets."""
        observation = as_read(self.read(observation, ids), self.layout)
        links = None
        if self.channel:
            links = links_of(observation, self.layout, self.channel, draws.lost, ids)
        informed = exchanged(self.network, memory, links)
        if self.reads_ids:
            observation = with_ids(observation, ids)
        output, next_memory = jax.vmap(self.step)(observation.masked(), informed, draws.noise)
        scores = perturbed(output.scores, draws.perturbation)
        policy = self.distribution(scores, observation.action_mask)
        action = policy.sample(draws.action) if recorded is None else recorded
        next_memory = jax.vmap(self.network.after_action)(next_memory, action)
        noise = draws.noise if output.noise is None else output.noise
        odds = policy.log_probability(action)
        decision = Decision(
            memory, noise, action, odds, output.belief, draws.perturbation, links=links
        )
        if draws.perturbation is not None:
            plain = self.distribution(output.scores, observation.action_mask)
            decision = dataclasses.replace(decision, surprise=-plain.log_probability(action))
        shown = dataclasses.replace(output, belief=None)
        return decision, zero_where(~observation.alive, next_memory), shown

    def overruled(
        self, observation: Observation, memory: Memory, draws: Draws, action: Array
    ) -> Memory:
        return self(observation, memory, draws, action)[1]

    def step(self, view: View, memory: Memory, noise: Any) -> tuple[Output, Memory]:
        """One agent's network, with raw rows in and out. Any id is among the columns it gets."""
        output, memory = self.network(scaled(view, self.scaling), memory, noise)
        if output.inferred is not None and self.scaling is not None:
            output = dataclasses.replace(output, inferred=self.scaling.restore(output.inferred))
            if output.doubt is not None and (geometry := self.layout.geometry):
                gain = self.scaling.gain[self.layout.features.index(geometry.offset[0])]
                output = dataclasses.replace(
                    output, doubt=output.doubt / jnp.where(gain > 0, gain, 1)
                )
        if output.inferred is not None and self.reads_ids:
            inferred = output.inferred[:, : len(self.layout.features)]
            output = dataclasses.replace(output, inferred=inferred)
        return output, memory

    def distribution(self, scores: Array, legal: Array) -> Distribution:
        if self.exploration is None:
            return distribution(self.layout.action_space, scores, legal, squashed=self.squashed)
        return epsilon_greedy(scores, legal, self.exploration * self.sample)


def _for_each(agents: int, tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (agents, *jnp.shape(leaf))), tree)


def _is_choice(part: Any) -> bool:
    return isinstance(part, Choice)


def _count(draws: Array) -> int:
    return math.prod(draws.shape[1:])
