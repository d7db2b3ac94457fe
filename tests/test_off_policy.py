"""The targets and losses of QMIX and SAC, against plain loops."""

import dataclasses

import equinox as eqx
import jax
import learning
import numpy as np
import pytest
import toys
from helpers import assert_trees_close
from scipy import special, stats
from skirmish import quick_jit, shaken
from test_rewards import (
    DEVIATION,
    ENVS,
    GAMMA,
    GROUP,
    LAMBDA,
    MEAN,
    SIZES,
    TIME,
    credited,
    lambda_returns,
    random_rollout,
)

import ma2rl
from ma2rl.algorithms.off_policy import ActionCritic
from ma2rl.core.settings import LearnSettings
from ma2rl.core.spaces import Box
from ma2rl.core.trees import merge_axes, take
from ma2rl.learners.advantages import ValueNormaliser
from ma2rl.learners.base import UpdateConfig
from ma2rl.learners.qmix import MIXING_WEIGHTS, UTILITY_UNIT, QMix, mixed
from ma2rl.learners.sac import ENTROPY_PER_ELEMENT, FIRST_TEMPERATURE, SoftActorCritic
from ma2rl.learners.unroll import critic_scores
from ma2rl.nn.actions import distribution

RNG, KEY, SPACE = np.random.default_rng(0), jax.random.key(0), Box(-1, 1, (1,))
CASES = pytest.mark.parametrize(
    ("reward", "truncation"), [("sum", "end"), ("sum", "bootstrap"), ("own", "bootstrap")]
)


class Twins(toys.Reactive):
    """Two values, linear in the agent's own row and action."""

    def decide(self, view, percept, recalled, noise):
        return ma2rl.Output(self.head(jax.numpy.concatenate([view.entities[0], view.action])))


def learned_from(rollouts, learner, networks, space=None, chunk=1, **settings):
    """The batch, under the axes `time env task`, the loss's metrics, and its gradient."""
    settings |= {"gamma": GAMMA, "gae_lambda": LAMBDA, "horizon": TIME, "chunk": chunk}
    settings = LearnSettings(centre_rewards=False, **settings)
    config = UpdateConfig(settings, learner, {}, space=space, groups=(GROUP,))
    # With so much weight, this rollout leaves the normaliser as it is.
    normaliser = ValueNormaliser(*(np.full(2, x, np.float32) for x in (MEAN, DEVIATION**2, 1e9)))

    def learn(rollouts):
        _, (experience,) = learning.experience_of(config, networks, rollouts)
        _, batch = learner.targets(config, networks, normaliser, experience, KEY)
        parts = vars(networks) | learner.further_weights()
        loss = jax.grad(lambda x: learner.loss(config, x, merge_axes(batch, 1), KEY), has_aux=True)
        return batch, *loss(parts)[::-1]

    return quick_jit(learn)(rollouts)


def linear(network, seen, *more):
    inputs = np.concatenate([seen.entities[..., 0, :] * seen.alive[..., None], *more], -1)
    return inputs @ network.head.weight + network.head.bias


def expected_targets(rollout, following, reward, truncation):
    """With the learners that count."""
    outcome = rollout.outcome
    ended = (outcome.done if truncation == "end" else outcome.terminated)[..., None]
    rewards, counted = outcome.reward.sum(-1, keepdims=True), np.ones_like(ended)
    if reward == "own":
        rewards, counted = credited(rollout), rollout.observation.alive
        ended = ended | ~rollout.successor.alive
    returns = lambda_returns(rewards, MEAN + DEVIATION * following, ended, outcome.truncated)
    return (returns - MEAN) / DEVIATION, counted


def mixed_by_loop(utilities, weights, alive):
    values = np.zeros(alive.shape[:-1])
    for at in np.ndindex(values.shape):
        if len(living := weights[at][alive[at]]):
            first, bias, second = np.split(living[:, :-1], 3, axis=-1)
            hidden = utilities[at][alive[at]] @ abs(first) + bias.mean(0)
            hidden = np.where(hidden > 0, hidden, np.expm1(hidden))
            values[at] = (abs(second).mean(0) * hidden).mean() + living[:, -1].mean()
    return values


@CASES
def test_qmix_pulls_the_mixed_utilities_to_pengs_target(reward, truncation):
    actor, critic = toys.Reactive(2, 2, RNG), toys.Reactive(2, MIXING_WEIGHTS, RNG)
    networks, rollouts = shaken(ma2rl.ActorCritic(actor, critic)), list(map(random_rollout, SIZES))
    batch, losses, _ = learned_from(
        rollouts, QMix(), networks, reward=reward, truncation=truncation
    )

    def joint(utilities, seen):
        weights, utilities = linear(networks.critic, seen), UTILITY_UNIT * utilities
        if reward == "own":
            return utilities + weights[..., -1]
        return mixed_by_loop(utilities, weights, seen.alive)[..., None]

    errors = []
    for task, rollout in enumerate(rollouts):
        seen, later = rollout.observation, rollout.successor
        best = np.where(later.action_mask, linear(networks.actor, later), -np.inf).max(-1)
        targets, counted = expected_targets(rollout, joint(best, later), reward, truncation)
        got = batch.value_target[:, :, task, : counted.shape[-1]]
        assert_trees_close(got[counted], targets[counted], 1e-4)
        actions = rollout.decision.action[..., None]
        taken = np.take_along_axis(linear(networks.actor, seen), actions, -1)[..., 0]
        errors.append(special.huber(10, joint(taken, seen) - targets)[counted].mean())
    assert_trees_close(losses["value_loss"], np.mean(errors), 1e-4)


def test_the_mix_rises_with_each_living_agents_utility_and_with_no_others():
    utilities, weights = RNG.normal(size=(50, 7)), RNG.normal(size=(50, 7, MIXING_WEIGHTS))
    alive = RNG.random((50, 7)) < 0.7
    slopes = quick_jit(jax.grad(lambda x: mixed(x, weights, alive).sum()))(utilities)
    np.testing.assert_array_equal(np.sign(slopes), alive)


def test_later_chunks_start_from_the_memory_of_todays_actor():
    actor, critic = toys.Recurrent(2, 2, RNG), toys.Reactive(2, MIXING_WEIGHTS, RNG)
    networks, stored = shaken(ma2rl.ActorCritic(actor, critic)), RNG.normal(size=(ENVS, 3, 6))
    rollout = random_rollout(SIZES[1]).remembering(np.float32(stored[None]))
    config = UpdateConfig(LearnSettings(horizon=TIME, chunk=3), QMix(), {}, groups=(GROUP,))

    def starts(rollout):
        _, (experience,) = learning.experience_of(config, networks, [rollout] * 2)
        _, batch = QMix().targets(config, networks, ValueNormaliser.initial(2), experience, KEY)
        return batch.decision.memory[:, :, 0]

    gru, memory, expected, seen = networks.actor.gru, stored, [], rollout.observation
    for time in range(TIME):
        expected.append(memory)
        memory = gru.step(gru.project(seen.entities[time, :, :, 0]), np.float32(memory))
        memory = memory * (seen.alive[time] & ~rollout.outcome.done[time, :, None])[..., None]
    assert_trees_close(quick_jit(starts)(rollout), np.float32(expected[::3]), 1e-4)


def squashed_by_hand(scores, gumbel):
    """An action, and its log-density."""
    mean, share = 4 * np.tanh(scores[..., 0] / 4), special.expit(scores[..., 1] + 1.5)
    deviation = 0.01 * 150**share
    drawn = mean + deviation * stats.norm.ppf(special.expit(gumbel[..., 0] - gumbel[..., 1]))
    density = stats.norm.logpdf(drawn, mean, deviation) + 2 * np.log(np.cosh(drawn))
    return np.tanh(drawn)[..., None], density


def with_real_actions(rollout):
    def unmasked(seen):
        return dataclasses.replace(seen, action_mask=seen.action_mask[..., :0])

    action = np.float32(RNG.uniform(-1, 1, (*rollout.decision.action.shape, 1)))
    made = dataclasses.replace(rollout.decision, action=action)
    now, later = map(unmasked, (rollout.observation, rollout.successor))
    return dataclasses.replace(rollout, observation=now, decision=made, successor=later)


@CASES
def test_sacs_targets_and_three_losses(reward, truncation):
    networks = shaken(ma2rl.ActorCritic(toys.Reactive(2, 2, RNG), Twins(3, 2, RNG)))
    rollouts = [with_real_actions(random_rollout(size)) for size in SIZES]
    batch, losses, gradient = learned_from(
        rollouts, SoftActorCritic(), networks, SPACE, reward=reward, truncation=truncation
    )
    draws = np.float64(jax.random.gumbel(KEY, (TIME, ENVS, 2, 3, 2)))
    later_draws = draws[[*range(1, TIME), -1]]

    def twins(seen, action):
        values = np.moveaxis(linear(networks.critic, seen, action), -1, 0) * seen.alive
        count = seen.alive.sum(-1, keepdims=True).clip(1)
        return values if reward == "own" else values.sum(-1, keepdims=True) / count

    errors, gains, entropies = [], [], []
    for task, rollout in enumerate(rollouts):
        seen, later = rollout.observation, rollout.successor
        own = np.s_[:, :, task, : seen.alive.shape[-1]]
        action, _ = squashed_by_hand(linear(networks.actor, later), later_draws[own])
        following = twins(later, action).min(0)
        targets, counted = expected_targets(rollout, following, reward, truncation)
        got = batch.value_target[:, :, task, : counted.shape[-1]]
        assert_trees_close(got[counted], targets[counted], 1e-3)

        values = twins(seen, rollout.decision.action)
        errors.append(special.huber(10, values - targets)[:, counted].mean())
        action, density = squashed_by_hand(linear(networks.actor, seen), draws[own])
        gains.append(twins(seen, action).min(0)[counted].mean())
        entropies.append(-density[seen.alive].mean())
    entropy = np.mean(entropies)
    assert_trees_close(losses["value_loss"], np.mean(errors), 1e-3)
    assert_trees_close(losses["policy_loss"], -np.mean(gains) - FIRST_TEMPERATURE * entropy, 1e-3)
    assert_trees_close(gradient["temperature"], entropy - ENTROPY_PER_ELEMENT, 1e-3)


def test_a_squashed_density_sums_to_one():
    actions, legal = np.linspace(-1, 1, 20_001)[1:-1, None], np.zeros(0, bool)
    policy = distribution(SPACE, np.float32([0.4, -0.5]), legal, squashed=True)
    assert np.exp(policy.log_probability(actions)).mean() * 2 == pytest.approx(1, abs=1e-3)


def test_with_its_own_reward_an_agent_does_not_follow_its_mates_values():
    layout = dataclasses.replace(toys.LAYOUT, own_actions=(), action_space=SPACE)
    critic = ActionCritic(layout, ma2rl.LayerSettings(), RNG)
    views = take(random_rollout(SIZES[1]).observation, (0, 0))
    views = eqx.tree_at(lambda each: each.alive, views, np.ones(3, bool)).unmasked()

    def values(action, selfish):
        return critic_scores(critic, dataclasses.replace(views, action=action), selfish=selfish)

    slopes, true = (
        quick_jit(jax.jacobian(lambda x, so=so: values(x, so)))(np.zeros((3, 1), "f4")).squeeze()
        for so in (True, False)
    )
    assert true.all()
    assert_trees_close(slopes, true * np.eye(3), 1e-5)
