"""One step of training, as a pure function of one state: play, preprocess, update.

It is written for one seed, and for one device's share of the environments.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

from ma2rl.backend.keys import as_key
from ma2rl.backend.placement import ByEnv, own_share, sum_over_devices
from ma2rl.core.agent_ids import layout_with_ids, with_ids
from ma2rl.core.columns import as_read, joined_views
from ma2rl.core.messages import Channel, shares_tracks, with_entity_ids
from ma2rl.core.neighbours import in_reach
from ma2rl.core.network import Network
from ma2rl.core.settings import RewardMode
from ma2rl.core.spaces import can_act
from ma2rl.core.trees import over, zero_where
from ma2rl.core.types import Layout, Observation, Outcome, Rollout, Size
from ma2rl.envs import Env
from ma2rl.learners.base import Experience, Metrics, UpdateConfig
from ma2rl.learners.breakout import Breakout, Weights, logit_noise
from ma2rl.learners.groups import by_task, stack_groups
from ma2rl.learners.normalisation import refitted
from ma2rl.learners.preprocess import TaskStatistics, preprocess
from ma2rl.learners.segments import Segments
from ma2rl.nn import Scaling
from ma2rl.play.acting import Actor
from ma2rl.play.base import Behaviour
from ma2rl.training.rollout import KEYS_PER_STEP, EpisodeStatistics, episode_statistics, rollout
from ma2rl.training.self_play import next_opponent
from ma2rl.training.staggering import to_abandon

UPDATE_KEY, OPPONENT_KEY, PERTURBATION_KEY, FIRST_PLAY_KEY = range(4)
# Shaping fades out over this share of a run, as in JaxMARL's scripts for Overcooked.
SHAPED_SHARE = 0.5


@dataclass(frozen=True)
class Tasks:
    """What a step plays. Its tasks are of one family."""

    envs: tuple[Env[Any] | None, ...]
    """None for a host simulator or offline data, which the host plays."""
    sizes: tuple[Size, ...]
    has_wins: tuple[bool, ...]
    staggered: tuple[bool, ...]
    copies: int
    """Parallel episodes of each, over all devices."""
    layout: Layout
    reads_ids: bool
    neighbours: int
    channel: Channel | None
    reward: RewardMode
    """How a return adds up."""
    credited: bool
    """Whether each agent learns from its `credit`."""
    breaks_out: bool
    """Whether a breakout can happen in this run."""


class TrainState(eqx.Module):
    """All that a run needs to go on."""

    key: UInt32[Array, " 2"]
    updates: Int[Array, ""]
    learner: Any
    scaling: Scaling | None
    runners: ByEnv
    """By task, the episodes under way."""
    earned: ByEnv
    """By task, their returns so far."""
    statistics: tuple[TaskStatistics, ...]
    """By group of tasks."""
    pool: Actor | None = None
    """For self-play."""
    breakout: Breakout | None = None

    @property
    def weights(self) -> Weights:
        return self.learner.networks, self.scaling


class Report(eqx.Module):
    """What one step tells the host."""

    metrics: Metrics
    episodes: EpisodeStatistics
    """By task."""
    stuck: Float[Array, ""]
    """Above zero if a living agent had no legal action."""


class Stages(NamedTuple):
    """The parts of a step. The host may compile each by itself, and play some tasks in Python."""

    play: Sequence[Callable[[UpdateConfig, TrainState], tuple[Any, Rollout]]]
    """By task."""
    prepare: Callable[..., tuple[TrainState, Sequence[Experience], Report]]
    update: Callable[..., tuple[Any, Metrics]]

    @staticmethod
    def of(tasks: Tasks) -> "Stages":
        plays = [functools.partial(play, tasks, task) for task in range(len(tasks.envs))]
        return Stages(plays, functools.partial(prepare, tasks), functools.partial(update))


Step = tuple[TrainState, Report, list[Outcome]]


def train_step(stages: Stages, config: UpdateConfig, state: TrainState) -> Step:
    runners, rollouts = zip(*(play(config, state) for play in stages.play), strict=True)
    outcomes, rollouts = list(map(_logged, rollouts)), tuple(x.reporting({}) for x in rollouts)
    later, experience, report = stages.prepare(config, state, rollouts)
    learner, metrics = stages.update(config, state, experience)
    later = replace(later, learner=learner, runners=ByEnv(runners))
    return later, replace(report, metrics=metrics | report.metrics), outcomes


def train_steps(
    tasks: Tasks, most: int, config: UpdateConfig, state: TrainState, count: Int[Array, ""]
) -> Step:
    """`count` steps of compiled tasks in one call. Results come under a first axis of `most`."""
    step = jax.jit(functools.partial(train_step, Stages.of(tasks), config))  # To trace it once

    def body(index: Array, carry: tuple[TrainState, Any]) -> tuple[TrainState, Any]:
        state, *results = step(carry[0])
        return state, jax.tree.map(lambda all_, new: all_.at[index].set(new), carry[1], results)

    _, *shapes = jax.eval_shape(step, state)
    blank = jax.tree.map(lambda like: jnp.zeros((most, *like.shape), like.dtype), shapes)
    state, (reports, outcomes) = jax.lax.fori_loop(0, count, body, (state, blank))
    return state, reports, outcomes


def play(tasks: Tasks, task: int, config: UpdateConfig, state: TrainState) -> tuple[Any, Rollout]:
    """A rollout of one compiled task."""
    env, (actor, opponent, noise, abandon) = tasks.envs[task], behaviour(tasks, task, config, state)
    assert env is not None
    env = env if opponent is None else env.against(opponent)
    shape = (tasks.copies, KEYS_PER_STEP, config.settings.horizon)
    keys = _keys(state, FIRST_PLAY_KEY + task * math.prod(shape), shape, by_env=True)
    runners, played = rollout(env, config.settings, actor, state.runners.value[task], keys, noise)
    return runners if abandon is None else zero_where(abandon, runners), played


def prepare(
    tasks: Tasks, config: UpdateConfig, state: TrainState, rollouts: Sequence[Rollout]
) -> tuple[TrainState, Sequence[Experience], Report]:
    """What the learner or its buffer gets, and the next state without its learner and runners."""
    actor, _, pool = _players(tasks, config, state)
    earned, episodes = _episodes(tasks, state.earned.value, rollouts)
    breakout, bonus = _breakout(tasks, config, state, episodes, [x.outcome for x in rollouts])

    progress = _steps(config, state) / config.total_steps
    rollouts = [_as_read(tasks, state.scaling, _rewarded(tasks, each)) for each in rollouts]
    groups = stack_groups(config.groups, rollouts, actor.network, config.settings.reward)
    experience: Sequence[Any]
    statistics, experience = preprocess(
        config, state.scaling, state.statistics, shaped(config, state, groups), bonus
    )
    if config.learner.replays:
        experience = tuple(map(Segments.of, groups, state.statistics))

    earned, statistics = _after_abandoning(tasks, config, state, earned, statistics)

    # This is for the next rollout. The update reads what the actor read.
    if (scaling := state.scaling) is not None:
        layout = layout_with_ids(tasks.layout) if tasks.reads_ids else tasks.layout
        scaling = refitted(scaling, layout, [each.observation for each in groups], progress)

    updates, unknown = state.updates + 1, ByEnv(None)
    later = TrainState(
        state.key, updates, None, scaling, unknown, ByEnv(earned), statistics, pool, breakout
    )
    report = Report(_actor_statistics(actor.network, groups), episodes, _stuck(config, rollouts))
    return later, experience, report


def update(
    config: UpdateConfig,
    state: TrainState,
    experience: Sequence[Experience],
    round_: Int[Array, ""] | None = None,
) -> tuple[Any, Metrics]:
    steps, key = _steps(config, state), _keys(state, UPDATE_KEY)
    key = key if round_ is None else jax.random.fold_in(key, round_)
    return config.learner.update(config, state.learner, experience, steps, key)


def shaped(config: UpdateConfig, state: TrainState, rollouts: Sequence[Rollout]) -> list[Rollout]:
    """With as much of any shaping in their rewards as is left by now."""
    share = jnp.maximum(1 - _steps(config, state) / config.total_steps / SHAPED_SHARE, 0)

    def added(outcome: Outcome) -> Outcome:
        if outcome.shaping is None:
            return outcome
        return replace(outcome, reward=outcome.reward + share * outcome.shaping, shaping=None)

    return [replace(each, outcome=added(each.outcome)) for each in rollouts]


def behaviour(tasks: Tasks, task: int, config: UpdateConfig, state: TrainState) -> Behaviour:
    actor, opponent, _ = _players(tasks, config, state)
    noise, abandon = (each(tasks, task, config, state) for each in (_perturbation, _to_abandon))
    return Behaviour(actor, opponent, noise, abandon)


def _players(
    tasks: Tasks, config: UpdateConfig, state: TrainState
) -> tuple[Actor, Actor | None, Actor | None]:
    """The actor of the next rollout and, in self-play, its opponent and the next pool."""
    exploration = config.learner.exploration(_steps(config, state) / config.total_steps)
    network = state.learner.networks.actor
    fixed = tasks.reads_ids, config.learner.squashes, tasks.neighbours, tasks.channel
    actor = Actor(network, state.scaling, tasks.layout, True, exploration, *fixed)
    if state.pool is None:
        return actor, None, None
    pool, opponent = next_opponent(state.pool, actor, state.updates, _keys(state, OPPONENT_KEY))
    return actor, opponent, pool


def _perturbation(
    tasks: Tasks, task: int, config: UpdateConfig, state: TrainState
) -> Float[Array, "env agent score"] | None:
    if not tasks.breaks_out or config.space is not None:
        return None
    size = tasks.sizes[task]
    shape = (tasks.copies, size.agents, tasks.layout.own_scores + size.targets)
    key = jax.random.fold_in(_keys(state, PERTURBATION_KEY), task)
    active = _breakout_now(tasks, config, state).bonus(config, state.updates)[task] > 0
    return active * own_share(logit_noise(key, shape))


def _to_abandon(
    tasks: Tasks, task: int, config: UpdateConfig, state: TrainState
) -> Bool[Array, " env"] | None:
    if not tasks.staggered[task]:
        return None
    pairs = zip(config.groups, state.statistics, strict=True)
    place, own = next((group.tasks.index(task), x) for group, x in pairs if task in group.tasks)
    ages = own.elapsed.value[:, place], own.since_start.value[:, place]
    key = jax.random.fold_in(_keys(state, PERTURBATION_KEY), len(tasks.envs) + task)
    return to_abandon(key, *ages, config.settings.horizon, tasks.copies)


def _after_abandoning(
    tasks: Tasks,
    config: UpdateConfig,
    state: TrainState,
    earned: tuple[Array, ...],
    statistics: tuple[TaskStatistics, ...],
) -> tuple[tuple[Array, ...], tuple[TaskStatistics, ...]]:
    """An abandoned episode is in no score, and its env's next one starts from nothing."""
    masks = [_to_abandon(tasks, task, config, state) for task in range(len(earned))]
    kept = [
        jnp.ones_like(x) if mask is None else ~mask for x, mask in zip(earned, masks, strict=True)
    ]
    later = (
        replace(
            own, elapsed=ByEnv(own.elapsed.value * jnp.stack([kept[x] for x in group.tasks], 1))
        )
        for group, own in zip(config.groups, statistics, strict=True)
    )
    return tuple(map(jnp.multiply, earned, kept)), tuple(later)


def _steps(config: UpdateConfig, state: TrainState) -> Float[Array, ""]:
    return state.updates * float(config.steps_per_update)


def _keys(
    state: TrainState, first: int, shape: tuple[int, ...] = (), *, by_env: bool = False
) -> PRNGKeyArray:
    """This step's, by number. To a counter-based generator, keys in a row are as good as any."""
    numbers = jnp.arange(first, first + math.prod(shape), dtype=np.uint32).reshape(shape)
    numbers = own_share(numbers) if by_env else numbers
    counts = jnp.stack(jnp.broadcast_arrays(state.updates.astype(np.uint32), numbers), axis=-1)
    return as_key(state.key + counts)


def _episodes(
    tasks: Tasks, earned: Sequence[Array], rollouts: Sequence[Rollout]
) -> tuple[tuple[Array, ...], EpisodeStatistics]:
    def of_task(earned: Array, rollout: Rollout) -> tuple[Array, EpisodeStatistics]:
        reward = rollout.outcome.team_reward(rollout.observation.members, tasks.reward)
        later, ended = episode_statistics(earned, replace(rollout.outcome, reward=reward))
        if (noise := rollout.decision.perturbation) is not None:  # A score is of plain sampling.
            ended = zero_where(noise[0].any((1, 2)), ended)
        return later, ended

    later, statistics = zip(*map(of_task, earned, rollouts), strict=True)
    return later, sum_over_devices(
        jax.tree.map(lambda *x: jnp.stack(list(map(jnp.sum, x))), *statistics)
    )


def _logged(rollout: Rollout) -> Outcome:
    """In which no perturbed episode ends, so that the log leaves out their `info`."""
    outcome, noise = rollout.outcome, rollout.decision.perturbation
    if noise is None or not outcome.info:
        return outcome
    plain = ~noise.any((-2, -1))
    terminated, truncated = outcome.terminated & plain, outcome.truncated & plain
    return replace(outcome, terminated=terminated, truncated=truncated)


def _breakout(
    tasks: Tasks,
    config: UpdateConfig,
    state: TrainState,
    episodes: EpisodeStatistics,
    outcomes: Sequence[Outcome],
) -> tuple[Breakout | None, Float[Array, " task"] | None]:
    """Its next state, and the bonus for each nat of one agent's entropy."""
    breakout, bonus = state.breakout, None
    if breakout is None:
        return None, None
    if tasks.breaks_out:  # A shorter run still counts its wins, since it may be extended.
        breakout, agents = _breakout_now(tasks, config, state), [x.agents for x in tasks.sizes]
        bonus = breakout.bonus(config, state.updates) / np.where(config.by_agent, 1, agents)
    return breakout.after(config, episodes.wins, episodes.episodes, outcomes), bonus


def _breakout_now(tasks: Tasks, config: UpdateConfig, state: TrainState) -> Breakout:
    assert state.breakout is not None
    deviation = by_task(config.groups, [each.deviation for each in state.learner.advantages])
    deviation *= np.array(tasks.has_wins)
    return state.breakout.before(config, state.updates, deviation, state.weights)


def _rewarded(tasks: Tasks, rollout: Rollout) -> Rollout:
    outcome, credit = replace(rollout.outcome, credit=None), rollout.outcome.credit
    if tasks.credited and credit is not None:
        outcome = replace(outcome, reward=credit, shaping=None)
    return replace(rollout, outcome=outcome)


def _as_read(tasks: Tasks, scaling: Scaling | None, rollout: Rollout) -> Rollout:
    """With the columns that the actor read, and a global state that fits the critic.

    One of another size is another team's. In its place the critic gets a constant.
    """
    size = tasks.layout.state_size

    def read(seen: Observation) -> Observation:
        if shares_tracks(tasks.channel):
            seen = with_entity_ids(seen, tasks.layout, tasks.neighbours)
        seen = as_read(in_reach(seen, tasks.layout, tasks.neighbours), tasks.layout)
        seen = replace(seen, state=joined_views(seen, tasks.layout), places=None)
        if seen.state is None or seen.state.shape[-1] != size:
            origin = scaling.of_state.origin if scaling and scaling.of_state else 0.0
            blank = origin + jnp.zeros((*seen.alive.shape[:-1], size))
            seen = replace(seen, state=blank if size else None)
        return with_ids(seen) if tasks.reads_ids else seen

    now, following = read(rollout.observation), read(rollout.successor)
    return replace(rollout, observation=now, successor=following)


def _actor_statistics(actor: Network, groups: Sequence[Rollout]) -> Metrics:
    """Means over the steps of living agents."""

    def summed(rollout: Rollout) -> tuple[Metrics, Array]:
        alive = rollout.observation.alive
        numbers = over(4, lambda _, noise: actor.statistics(noise))(alive, rollout.decision.noise)
        totals = jax.tree.map(lambda each: each.sum((0, 1, 2, 3)), zero_where(~alive, numbers))
        return totals, alive.sum(dtype=float)

    totals, steps = sum_over_devices(jax.tree.map(lambda *x: sum(x), *map(summed, groups)))
    return {name: total / jnp.maximum(steps, 1) for name, total in totals.items()}


def _stuck(config: UpdateConfig, rollouts: Sequence[Rollout]) -> Float[Array, ""]:
    seen = (each.observation for each in rollouts)
    flags = [(each.alive & ~can_act(config.space, each.action_mask)).any() for each in seen]
    stuck: Array = sum_over_devices(jnp.array(flags, float).sum())
    return stuck
