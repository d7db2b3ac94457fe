"""Weights, with all that is needed to use them."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from ma2rl.errors import InputError
from ma2rl.models import ActorCritic, find_algorithm
from ma2rl.nn import Normaliser
from ma2rl.runtime import Stream
from ma2rl.settings import ModelSettings
from ma2rl.types import Layout, Size


@dataclass(frozen=True)
class Blueprint:
    """Everything that fixes the shapes and the meaning of a policy's weights."""

    algo: str
    model: ModelSettings
    layout: Layout
    size: Size
    """Of the first training task. It binds only algorithms that do not suit any size."""

    def build(self, seed: int = 0) -> ActorCritic:
        rng = np.random.default_rng([seed, Stream.WEIGHTS])
        return find_algorithm(self.algo).build(self.layout, self.size, self.model, rng)

    def check_fits(self, task: str, layout: Layout, size: Size) -> None:
        """Refuse a task that these weights cannot play."""
        ours = self.layout
        if layout.family != ours.family:
            raise InputError(
                f"{task} is of the {layout.family} family, and the policy is for {ours.family} "
                "tasks. Families have different rows and actions, so one policy cannot play both."
            )
        for name in ("features", "own_actions", "targeted"):
            if getattr(layout, name) != getattr(ours, name):
                raise InputError(
                    f"{task} has {name} = {getattr(layout, name)}, "
                    f"and the policy was made for {getattr(ours, name)}."
                )
        if size != self.size and not find_algorithm(self.algo).any_size:
            raise InputError(
                f"{self.algo}'s weights depend on the task's size. These are for "
                f"{self.size.agents} agents and {self.size.rows} rows, and {task} has "
                f"{size.agents} and {size.rows}. Entity algorithms, such as ma2rl, play any size."
            )


@dataclass(frozen=True, eq=False)
class Policy:
    """A trained team. Get one from `ma2rl.train` or `ma2rl.load`."""

    blueprint: Blueprint
    networks: ActorCritic = dataclasses.field(repr=False)
    normaliser: Normaliser = dataclasses.field(repr=False)

    @staticmethod
    def untrained(blueprint: Blueprint, seed: int = 0) -> "Policy":
        return Policy(blueprint, blueprint.build(seed), Normaliser.fresh())
