"""Running a network over chunks of steps, with only its memory inside the scan."""

from dataclasses import replace
from typing import Any

import jax
from jaxtyping import Array, Bool, Float

from ma2rl.core.messages import exchanged
from ma2rl.core.network import Belief, BeliefNetwork, Memory, Network, Output
from ma2rl.core.trees import over, zero_where
from ma2rl.core.types import Links, View
from ma2rl.learners.base import Batch

Scores = Float[Array, "time chunk agent score"]
Forget = Bool[Array, "time chunk agent"]


def step_without_noise(network: Network, views: View, memory: Memory) -> tuple[Output, Memory]:
    """One step of every agent."""
    noise = network.blank_noise(views.visible.shape[-1])
    return over(views.visible.ndim - 1, lambda view, own: network(view, own, noise))(views, memory)


def step_critic(critic: Network, views: View, memory: Memory) -> tuple[Array, Memory]:
    """Each agent's value at one step, and the next memory."""
    noise, axes = critic.blank_noise(views.visible.shape[-1]), views.visible.ndim - 1

    def value(view: View, percept: Any, memory: Memory) -> tuple[Array, Memory]:
        recalled, memory = critic.remember(percept, memory, noise)
        return critic.decide(view, percept, recalled, noise).scores[0], memory

    percepts = over(axes, lambda view: critic.perceive(view, noise))(views)
    percepts = over(axes - 1, critic.pool)(percepts, views.visible[..., 0])
    return over(axes, value)(views, percepts, memory)


def critic_scores(
    critic: Network, views: View, *, selfish: bool = False
) -> Float[Array, "*batch agent score"]:
    """Of a critic without memory. If `selfish`, no gradient passes from one agent to another."""
    axes = views.visible.ndim - 1
    own = over(axes, lambda view: critic.perceive(view, None))(views)
    pooled = over(axes - 1, critic.pool)(own, views.visible[..., 0])
    if selfish:
        pooled = jax.tree.map(lambda x, y: x + jax.lax.stop_gradient(y - x), own, pooled)
    output = over(axes, lambda view, percept: critic.decide(view, percept, None, None))
    scores: Array = output(views, pooled).scores
    return scores


def unroll(
    network: Network,
    views: View,
    noise: Any,
    memory: Memory,
    forget: Forget,
    actions: Array | None = None,
    *,
    pooled: bool = False,
    links: Links | None = None,
) -> tuple[Scores, Any]:
    """A network's scores along chunks, and what it recalled. Memory clears after `forget`."""
    percepts = over(3, network.perceive)(views, noise)
    if pooled:
        percepts = over(2, network.pool)(percepts, views.visible[..., 0])

    def step(memory: Memory, inputs: tuple) -> tuple[Memory, Any]:
        percept, noise, forget, action, links = inputs
        memory = exchanged(network, memory, links)
        remember = over(2, lambda _, *rest: network.remember(*rest))  # The rest may all be None.
        recalled, memory = remember(forget, percept, memory, noise)
        if action is not None:
            memory = over(2, network.after_action)(memory, action)
        return zero_where(forget, memory), recalled

    _, recalled = jax.lax.scan(step, memory, (percepts, noise, forget, actions, links))
    decide = over(3, lambda *inputs: network.decide(*inputs).scores)
    return decide(views, percepts, recalled, noise), recalled


def unroll_actor(actor: Network, batch: Batch, memory: Memory) -> tuple[Scores, Any]:
    """With the noise and the beliefs that it acted on, so that PPO's first ratio is 1."""
    decision = batch.decision
    views = replace(batch.inputs.masked, belief=decision.belief)
    return unroll(
        actor, views, decision.noise, memory, batch.forget, decision.action, links=decision.links
    )


def unroll_critic(critic: Network, batch: Batch, memory: Memory) -> tuple[Array, Any]:
    """Each agent's value along chunks, and what the critic recalled."""
    views = batch.inputs.unmasked
    zero_noise = over(3, lambda view: critic.blank_noise(len(view.visible)))(views)
    scores, recalled = unroll(critic, views, zero_noise, memory, batch.forget, pooled=True)
    return scores[..., 0], recalled


def unroll_filter(
    actor: BeliefNetwork,
    views: View,
    memory: Memory,
    forget: Forget,
    actions: Array,
    links: Links | None = None,
) -> Belief:
    """The beliefs along chunks, made anew."""

    def step(memory: Memory, inputs: tuple) -> tuple[Memory, Belief]:
        view, forget, action, links = inputs
        belief, memory = over(2, actor.filter)(view, exchanged(actor, memory, links))
        return zero_where(forget, over(2, actor.after_action)(memory, action)), belief

    return jax.lax.scan(step, memory, (views, forget, actions, links))[1]
