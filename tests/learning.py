"""A learner's stages, on rollouts that a test has made up."""

import dataclasses
import functools

import jax

from ma2rl.core.trees import take
from ma2rl.learners.advantages import compute_advantages
from ma2rl.learners.groups import stack_groups
from ma2rl.learners.preprocess import TaskStatistics, preprocess


def as_collected(rollout, chunk=1):
    """Within an episode, a step's successor is the next step. A chunk keeps its first memory."""
    going_on = ~rollout.outcome.done[:-1]
    for successor, seen in zip(
        jax.tree.leaves(rollout.successor), jax.tree.leaves(rollout.observation), strict=True
    ):
        successor[:-1][going_on] = seen[1:][going_on]
    return rollout.remembering(take(rollout.decision.memory, slice(None, None, chunk)))


def experience_of(config, networks, rollouts, statistics=None):
    envs, kept = rollouts[0].outcome.done.shape[1], config.settings.kept_successors
    statistics = statistics or [TaskStatistics.initial(group, envs) for group in config.groups]
    rollouts = [
        dataclasses.replace(each, successor=take(each.successor, slice(-kept, None)))
        for each in rollouts
    ]
    groups = stack_groups(config.groups, rollouts, networks.actor, config.settings.reward)
    return preprocess(config, None, statistics, groups)


def with_advantages(config, state, experience):
    """Each group's next `AdvantageState`, and its batch."""
    value = functools.partial(config.learner.value, config, state.networks)
    return compute_advantages(config, value, state.advantages, experience)


def update(config, networks, rollouts):
    _, experience = experience_of(config, networks, rollouts)
    state = config.learner.init(config, networks, rollouts[0].outcome.done.shape[1])
    return config.learner.update(config, state, experience, 0.0, jax.random.key(0))
