"""What a replay buffer keeps of a rollout: raw values, since their normalisers move on."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array

from ma2rl.backend.placement import ByEnv
from ma2rl.core.trees import take
from ma2rl.core.types import Rollout
from ma2rl.learners.preprocess import TaskStatistics


class Segments(eqx.Module):
    """Of one group of tasks. Every leaf starts with the axes `time env task`."""

    rollout: Rollout
    """With the first step's memory alone, and without beliefs."""
    starts: list[Array]
    """What the statistics knew of each env before that step, such as its episode's age."""

    @staticmethod
    def of(rollout: Rollout, statistics: TaskStatistics) -> "Segments":
        made = rollout.decision
        made = replace(made, memory=take(made.memory, slice(1)), belief=None)
        parts = jax.tree.leaves(statistics, _is_by_env)
        starts = [each.value[None] for each in parts if _is_by_env(each)]
        return Segments(replace(rollout, decision=made), starts)

    def statistics(self, latest: TaskStatistics) -> TaskStatistics:
        """The `latest`, for these envs."""
        starts = iter(self.starts)
        own: TaskStatistics = jax.tree.map(
            lambda part: ByEnv(next(starts)[0]) if _is_by_env(part) else part,
            latest,
            is_leaf=_is_by_env,
        )
        return own


def _is_by_env(part: Any) -> bool:
    return isinstance(part, ByEnv)
