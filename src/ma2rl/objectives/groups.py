"""Tasks of like size share one padded batch, so an update compiles once per group, not per task."""

import itertools
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ma2rl.core.network import Network
from ma2rl.core.settings import RewardMode
from ma2rl.core.trees import pad_to
from ma2rl.core.types import Decision, Rollout, Size

MAX_GROUPS = 4
# Groups merge, even below that number, if padding adds less than this share to the work.
TOLERATED_PADDING = 0.05


@dataclass(frozen=True)
class Group:
    tasks: tuple[int, ...]
    size: Size
    recorded: bool = False
    ranged: tuple[int, ...] = ()
    """Those of its tasks whose rewards are levelled by size."""

    @property
    def work(self) -> int:
        return len(self.tasks) * self.size.agents * self.size.rows

    def joined(self, other: "Group") -> "Group":
        size = Size(*map(max, self.size, other.size))
        return Group(self.tasks + other.tasks, size, self.recorded, self.ranged + other.ranged)


def group_tasks(
    sizes: Sequence[Size], recorded: Container[int] = (), ranged: Container[int] = ()
) -> tuple[Group, ...]:
    """Recorded tasks have another loss, so they stay apart from the rest."""
    alone = [
        Group((task,), size, task in recorded, (task,) * (task in ranged))
        for task, size in enumerate(sizes)
    ]
    kinds = ([group for group in alone if group.recorded == kind] for kind in (False, True))
    return tuple(itertools.chain.from_iterable(map(_merged, kinds)))


def _merged(groups: list[Group]) -> list[Group]:
    """Merge, again and again, the two groups whose union needs the least padding."""
    unpadded = sum(group.work for group in groups)

    def padding(pair: tuple[Group, Group]) -> int:
        return pair[0].joined(pair[1]).work - pair[0].work - pair[1].work

    while len(groups) > 1:
        pair = min(itertools.combinations(groups, 2), key=padding)
        work = sum(group.work for group in groups) + padding(pair)
        if len(groups) <= MAX_GROUPS and work > (1 + TOLERATED_PADDING) * unpadded:
            break
        groups = [group for group in groups if group not in pair] + [pair[0].joined(pair[1])]
    return groups


def task_order(groups: Sequence[Group]) -> np.ndarray:
    """The indices that put values, joined group by group, back in the order of the tasks."""
    return np.argsort([task for group in groups for task in group.tasks])


def stack_group(
    group: Group, rollouts: Sequence[Rollout], actor: Network, reward: RewardMode = "mean"
) -> Rollout:
    """The group's rollouts, padded to its size, under the axes `time env task`.

    Rewards gain the axis `learner`: the agents if each learns from its own, or else the one team.
    """

    def rewarded(rollout: Rollout) -> Rollout:
        outcome, seen = rollout.outcome, rollout.observation
        if reward == "own":
            spare = [(0, 0), (0, 0), (0, group.size.agents - seen.alive.shape[-1])]
            rewards = jnp.pad(outcome.reward, spare)
        else:
            rewards = outcome.team_reward(seen.members, reward)[..., None]
        return replace(rollout, outcome=replace(outcome, reward=rewards))

    padded = [pad(rewarded(rollouts[task]), group.size, actor) for task in group.tasks]
    return jax.tree.map(lambda *leaves: jnp.stack(leaves, axis=2), *padded)


def pad(rollout: Rollout, size: Size, actor: Network) -> Rollout:
    def grown(leaf: Array, like: Array) -> Any:
        return pad_to(leaf, (*leaf.shape[:2], size.agents, *like.shape))

    action = jnp.zeros(rollout.decision.action.shape[3:])
    blank = Decision(
        actor.blank_memory(size.rows), actor.blank_noise(size.rows), action, jnp.zeros(())
    )
    return Rollout(
        observation=rollout.observation.padded(size),
        decision=jax.tree.map(grown, rollout.decision, blank),
        outcome=rollout.outcome,
        successor=rollout.successor.padded(size),
    )
