"""The seam between the update and a way of learning: values to bootstrap from, and a loss."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ma2rl.core.network import ActorCritic, Memory
from ma2rl.core.settings import LearnSettings, RewardMode
from ma2rl.core.spaces import Space
from ma2rl.core.types import Decision, Hindsight, Observation, View
from ma2rl.nn import Scaling, scaled
from ma2rl.objectives.clock import showing
from ma2rl.objectives.groups import Group

Metrics = dict[str, Array]
Values = Float[Array, "*batch learner"]
"""The team is the one learner, unless each agent learns from its own reward."""


class Seen(NamedTuple):
    """A team's observation, and what its networks read of it."""

    observation: Observation
    views: View
    truth: View
    """With its hidden rows revealed, and the clock."""

    @staticmethod
    def of(observation: Observation, scaling: Scaling | None, dials: Array) -> "Seen":
        truth = showing(scaled(observation.unmasked(), scaling), dials)
        return Seen(observation, scaled(observation.masked(), scaling), truth)


class Batch(eqx.Module):
    """Chunks of consecutive steps. Every leaf starts with the axes `time chunk`."""

    observation: Observation
    decision: Decision
    critic_memory: Memory
    """From before the first step, in the form of `Objective.blank_memory`."""
    clock: Float[Array, "time chunk dial"]
    done: Bool[Array, "time chunk"]
    advantage: Values
    """Standardised within its task."""
    value: Values
    """As the networks gave it, so normalised."""
    value_target: Values
    value_weight: Values
    weight: Float[Array, "time chunk agent"]
    """Zero for the dead. A step's weights sum to 1 on average, whatever the task's size."""
    hindsight: Hindsight | None = None

    @property
    def forget(self) -> Bool[Array, "time chunk agent"]:
        return self.done[..., None] | ~self.observation.alive

    def per_living_agent(self, values: Array, steps: Any = slice(None)) -> Array:
        weighted = self.weight[steps] * values
        return jnp.where(self.observation.alive[steps], weighted, 0).sum(-1).mean()

    def per_learner(self, values: Values) -> Array:
        return (self.value_weight * values).sum(-1).mean()


class Loss(NamedTuple):
    total: Float[Array, ""]
    metrics: Metrics
    recalled: tuple[Any, Any]
    """By the actor and by the critic, for their own further losses."""


class Objective(abc.ABC):
    """A frozen dataclass, whose fields are its settings."""

    any_space: ClassVar[bool] = True
    """False if an action must be one choice."""

    @property
    def by_squads(self) -> bool:
        """True if some of a team's agents can stand for all of them in the loss."""
        return False

    @property
    def breaks_out(self) -> bool:
        """True if a team that keeps losing may be paid for its entropy."""
        return False

    @property
    def for_recorded_play(self) -> "Objective | None":
        """What learns in its place from actions that others chose, if anything can."""
        return None

    def exploration(self, progress: float) -> float | None:
        """The chance of a random action, if scores are values. None if they are a policy."""
        return None

    def after_update(self, networks: ActorCritic, gradient_steps: int) -> ActorCritic:
        """For weights that follow others, and no gradient."""
        return networks

    @abc.abstractmethod
    def blank_memory(self, networks: ActorCritic, rows: int) -> Memory:
        """What `values` carries for one agent."""

    @abc.abstractmethod
    def values(
        self, networks: ActorCritic, seen: Seen, memory: Memory, *, by_agent: bool
    ) -> tuple[Values, Memory]:
        """One step's values, from which λ-returns bootstrap."""

    @abc.abstractmethod
    def loss(
        self, networks: ActorCritic, seen: Seen, batch: Batch, recipe: "Recipe", key: PRNGKeyArray
    ) -> Loss: ...


@dataclass(frozen=True)
class Recipe:
    """All that is fixed when an update is compiled."""

    settings: LearnSettings
    objective: Objective
    space: Space | None = None
    loss_weights: Mapping[str, float] = field(default_factory=dict)
    """Of the networks' further losses. One that is not named weighs 1."""
    loss_steps: int | None = None
    """How many steps of each chunk get those losses. None for all."""
    reads_ids: bool = False

    @property
    def reward(self) -> RewardMode:
        return "mean" if self.settings.reward == "auto" else self.settings.reward

    @property
    def by_agent(self) -> bool:
        return self.reward == "own"

    def of_group(self, group: Group) -> "Recipe":
        objective = self.objective.for_recorded_play if group.recorded else self.objective
        assert objective is not None
        return replace(self, objective=objective)

    def squad_size(self, agents: int) -> int:
        """How many agents of a team each pass learns from."""
        return min(self.settings.squad or agents, agents) if self.objective.by_squads else agents
