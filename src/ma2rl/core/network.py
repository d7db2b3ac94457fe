"""What an algorithm gives the trainer: an actor and a critic, each written for one agent."""

import abc
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ma2rl.core.types import View

Memory = Any
"""Any pytree of arrays. All zeros is an episode's start."""
Losses = dict[str, Float[Array, ""]]


class Choice(eqx.Module):
    """Within a network's noise, the draw of one option. Any other array is drawn as a normal.

    For a skill, pass it to `nn.gumbel_softmax`. Give the result as `Output.skill`, and as this
    choice's `chosen` in `Output.noise`.
    """

    gumbel: Float[Array, "*batch option"]
    chosen: Float[Array, "*batch option"]
    """One-hot when an update replays a choice that is already made, else zeros."""

    @staticmethod
    def among(options: int) -> "Choice":
        return Choice(jnp.zeros(options), jnp.zeros(options))


class Output(eqx.Module):
    """What a network decides, and what a replay may show of it."""

    scores: Float[Array, " score"]
    """An actor's `layout.own_scores`, then one for each target. A critic gives one: the value."""
    skill: Float[Array, " skill"] | None = None
    """For display: a mode of behaviour, one-hot."""
    attention: Float[Array, " row"] | None = None
    """For display: the share of the agent's attention on each row."""
    inferred: Float[Array, "row feature"] | None = None
    """For display: what the network puts in the place of each hidden row."""
    identified: bool = eqx.field(static=True, default=False)
    """Whether an inferred row stands for that row's own entity, and not for any hidden one."""
    noise: Any = None
    """What an update should replay, if not the step's noise as drawn: see `Choice.chosen`."""
    doubt: Float[Array, " row"] | None = None
    """For display: how far from its entity each inferred row is expected to lie."""
    existence: Float[Array, " row"] | None = None
    """For display: the chance that each row's entity is still there."""
    belief: Float[Array, "row column"] | None = None
    """For MA2RL's own actor: the `View.belief` that it acted on."""
    told: Bool[Array, " row"] | None = None
    """For display: whether each inferred row comes from a teammate's sighting."""


class Network(eqx.Module):
    """One step of one agent, in three parts. A network without memory needs only `decide`.

    An update runs `perceive` and `decide` over all time steps at once, and only `remember` in a
    scan, so keep that one small. Every array of floats is a weight. An array of integers is saved,
    and stays as it is.
    """

    def blank_memory(self, rows: int) -> Memory:
        """Zeros, in the shape of the memory."""
        return jnp.zeros(0)

    def blank_noise(self, rows: int) -> Any:
        """Zeros in the shape of one step's random draws, as any pytree. Greedy play gets zeros.

        Draws are inputs, so an update can replay a rollout exactly and its first PPO ratio is 1.
        """
        return None

    def perceive(self, view: View, noise: Any) -> Any:
        """A percept: any arrays that depend on this step alone."""
        return None

    def pool(self, percepts: Any, alive: Bool[Array, " agent"]) -> Any:
        """For a critic alone: all agents' percepts, once each has learned of the others'."""
        return percepts

    def remember(self, percept: Any, memory: Memory, noise: Any) -> tuple[Any, Memory]:
        """What `decide` needs from the past, and the next memory."""
        return None, memory

    @abc.abstractmethod
    def decide(self, view: View, percept: Any, recalled: Any, noise: Any) -> Output: ...

    def after_action(self, memory: Memory, action: Array) -> Memory:
        """The next memory, once an action is chosen. Q(λ) does not replay this."""
        return memory

    def losses(self, view: View, truth: View, recalled: Any, key: PRNGKeyArray) -> Losses:
        """Further losses by name. `truth` is `view` with its hidden rows revealed."""
        return {}

    def statistics(self, noise: Any) -> dict[str, Array]:
        """From a step's replayed noise, numbers whose means over living agents join the metrics."""
        return {}

    def __call__(self, view: View, memory: Memory, noise: Any) -> tuple[Output, Memory]:
        percept = self.perceive(view, noise)
        recalled, memory = self.remember(percept, memory, noise)
        return self.decide(view, percept, recalled, noise), memory


class Belief(NamedTuple):
    prior: Any
    """What a filter predicted, before it saw the step."""
    posterior: Float[Array, "row column"] | None


class BeliefNetwork(Network):
    """An actor that reads a filter's beliefs, in `view.belief`.

    The filter learns from its own losses, and not from the policy's. So a rollout stores its
    beliefs as it does observations, and the policy's update need not run it.
    """

    @property
    @abc.abstractmethod
    def filter_weights(self) -> Any:
        """None if it has no filter after all, and so gives no beliefs."""

    def with_filter(self, weights: Any) -> "BeliefNetwork":
        network: BeliefNetwork = eqx.tree_at(lambda each: each.filter_weights, self, weights)
        return network

    @abc.abstractmethod
    def filter(self, view: View, memory: Memory) -> tuple[Belief, Memory]: ...

    @abc.abstractmethod
    def filter_losses(self, prior: Any, truth: View) -> Losses: ...

    def __call__(self, view: View, memory: Memory, noise: Any) -> tuple[Output, Memory]:
        belief, memory = self.filter(view, memory)
        output, memory = super().__call__(replace(view, belief=belief.posterior), memory, noise)
        return replace(output, belief=belief.posterior), memory


class ActorCritic(eqx.Module):
    """What an algorithm builds."""

    actor: Network
    critic: Network
    """Only training runs it. It reads unmasked rows and the clock, without noise."""
