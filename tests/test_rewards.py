"""Rewards by agent, Q(λ), and the numbers that a task reports at an episode's end."""

import dataclasses
import json

import equinox as eqx
import jax
import jax.numpy as jnp
import learning
import numpy as np
import pytest
import toys
from helpers import TINY, assert_trees_close, command, metrics
from scipy import special
from skirmish import quick_jit, shaken

import ma2rl
from ma2rl.core.settings import LearnSettings
from ma2rl.core.trees import merge_axes
from ma2rl.learners.advantages import ValueNormaliser
from ma2rl.learners.base import UpdateConfig
from ma2rl.learners.groups import Group
from ma2rl.nn.actions import epsilon_greedy

gym = pytest.importorskip("gymnasium.spaces")
pytestmark = pytest.mark.usefixtures("with_toys")


class HostedEarner:
    """The first of four agents earns 1 a step, for ten steps. Its mates may die at step 1."""

    possible_agents = ("a", "b", "c", "d")

    def __init__(self, deaths=True):
        self.deaths = deaths

    def action_space(self, agent):
        return gym.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.time, self.odd = list(self.possible_agents), 0, seed % 2
        return self.observe(), {}

    def observe(self):
        return {agent: {"entities": [[1, 0]], "visible": [True]} for agent in self.possible_agents}

    def step(self, actions):
        self.time += 1
        ended = {agent: self.time == 10 or (self.deaths and agent != "a") for agent in actions}
        self.agents = [agent for agent in actions if not ended[agent]]
        infos = {a: {"time": self.time, "first": a == "a", "name": a, "path": [1]} for a in actions}
        infos["a"] |= {"sometimes": np.float32(7)} if self.odd else {"never": np.nan}
        return self.observe(), {agent: agent == "a" for agent in actions}, ended, {}, infos

    def close(self):
        pass


class Earner(toys.Toy):
    """The same in JAX. What it pays the dead must not count."""

    def __init__(self, deaths=True):
        super().__init__(agents=4)
        self.deaths = deaths

    def alive(self, time):
        return (np.arange(4) == 0) | (time == 0) | (not self.deaths)

    def observe(self, key, state):
        seen = self.showing(0.0, alive=self.alive(state.time))
        return dataclasses.replace(seen, present=seen.present & seen.alive[:, None])

    def outcome(self, state, actions):
        first, acted = np.arange(4) == 0, self.alive(state.time - 1)
        info = {"time": state.time, "first": first, "never": np.nan}
        info["sometimes"] = jnp.where(state.coins[0], 7, jnp.nan)
        return ma2rl.Outcome(jnp.where(acted, first, 100), state.time == 10, False, False, info)


@pytest.mark.parametrize("task", [HostedEarner, Earner])
@pytest.mark.parametrize(
    ("deaths", "reward", "expected"),
    [(False, "mean", 2.5), (True, "mean", 2.5), (True, "sum", 10), (True, "own", 10)],
)
def test_no_return_rises_when_poor_earners_leave(task, deaths, reward, expected):
    (score,) = ma2rl.evaluate(
        "scripted:random", lambda: task(deaths), 16, reward=reward, in_process=True
    )
    assert score.return_mean == expected
    # A hosted task's numbers are those of the agents in its last step.
    first = 1 if deaths and task is HostedEarner else 0.25
    assert score.info == {"first": first, "sometimes": 7, "time": 10}


@pytest.mark.parametrize(
    ("task", "reward", "expected"), [(HostedEarner, "mean", 2.5), (Earner, "own", 10)]
)
def test_training_counts_and_reports_alike(task, reward, expected, tmp_path, capsys):
    settings = TINY | {"algo": "toy", "in_process": True, "out": tmp_path, "eval_episodes": 8}
    policy = ma2rl.train(task, eval_tasks=task, steps=96, reward=reward, **settings)

    first, *_, last = (line for line in metrics(tmp_path) if "train" in line)
    assert "info" not in next(iter(first["train"].values()))  # No episode has ended yet.
    for (got,) in (last["train"].values(), last["eval"].values()):
        assert (got["return_mean"], got["info"]["time"]) == (expected, 10)
    assert policy.reward == reward

    name = f"test_rewards:{task.__name__}"
    assert command("eval", tmp_path, "--tasks", name, "--in-process", "--json") == 0
    (score,) = json.loads(capsys.readouterr().out)
    assert (score["return_mean"], score["info"]["sometimes"]) == (expected, 7)


class Lottery(HostedEarner):
    """It speaks of a win in its fortieth episode, which no trial reaches, and in no other."""

    episodes = 0

    def step(self, actions):
        self.time, self.episodes = 9, self.episodes + 1
        *answer, _ = super().step(actions)
        return *answer, {"a": {"won": True}} if self.episodes == 40 else {}


def test_once_a_task_has_been_won_its_silence_is_a_loss_even_after_resuming(tmp_path):
    for updates in (6, 7):
        ma2rl.train(Lottery, algo="toy", steps=32 * updates, in_process=True, out=tmp_path, **TINY)
    rates = [line["train"]["test_rewards:Lottery"]["win_rate"] for line in metrics(tmp_path)]
    assert rates == [None] * 4 + [1 / 8, 0, 0]


def test_own_rewards_need_a_task_that_gives_them():
    with pytest.raises(ma2rl.InputError, match="toy:wage has one for the team"):
        ma2rl.train("toy:wage", algo="toy", reward="own", steps=32, **TINY)


TIME, ENVS, GAMMA, LAMBDA = 9, 4, 0.9, 0.7
SIZES = (ma2rl.Size(2, 3), ma2rl.Size(3, 5))
GROUP = Group((0, 1), SIZES[1])  # The first task is padded.
MEAN, DEVIATION = 2.0, 3.0  # Of the returns so far
NETWORKS = shaken(
    ma2rl.ActorCritic(*(toys.Reactive(2, n, np.random.default_rng(n)) for n in (2, 1)))
)


def random_rollout(size):
    """Agents die and join at random, and sometimes the first action is illegal."""
    rng = np.random.default_rng(size.agents)
    rollout = toys.random_rollout(rng, NETWORKS.actor, toys.LAYOUT, size, TIME, ENVS)
    for seen in (rollout.observation, rollout.successor):
        seen.action_mask[..., 0] = rng.random(seen.alive.shape) < 0.6
    rollout = learning.as_collected(rollout)
    rewards = np.float32(rng.normal(size=(TIME, ENVS, size.agents)))
    return dataclasses.replace(
        rollout, outcome=dataclasses.replace(rollout.outcome, reward=rewards)
    )


def learned_from(rollouts, learner, **settings):
    """The batch, under the axes `time env task`, and the loss's metrics."""
    settings |= {"gamma": GAMMA, "gae_lambda": LAMBDA, "horizon": TIME, "chunk": 1}
    settings = LearnSettings(centre_rewards=False, **settings)
    config = UpdateConfig(settings, learner, {}, groups=(GROUP,))
    # With so much weight, this rollout leaves the normaliser as it is.
    normaliser = ValueNormaliser(*(np.full(2, x, np.float32) for x in (MEAN, DEVIATION**2, 1e9)))
    state = learner.init(config, NETWORKS, ENVS)
    state = eqx.tree_at(lambda each: each.advantages[0].normaliser, state, normaliser)

    def learn(rollouts):
        _, experience = learning.experience_of(config, NETWORKS, rollouts)
        _, (batch,) = learning.with_advantages(config, state, experience)
        return batch, learner.loss(config, NETWORKS, merge_axes(batch, 1), jax.random.key(0))[1]

    return quick_jit(learn)(rollouts)


def scores(network, seen):
    return np.asarray(network.head(seen.entities[..., 0, :]))


def credited(rollout):
    """What an agent is paid while it is away goes to its last action in that episode."""
    alive, rewards = rollout.observation.alive, np.zeros_like(rollout.outcome.reward)
    for (time, env, agent), reward in np.ndenumerate(rollout.outcome.reward):
        last = time
        while not alive[last, env, agent] and last and not rollout.outcome.done[last - 1, env]:
            last -= 1
        rewards[last, env, agent] += alive[last, env, agent] * GAMMA ** (time - last) * reward
    return rewards


def lambda_returns(rewards, successor_values, ended, cut):
    """G = r + γ((1 − λ) V' + λ G'), one step and one learner at a time."""
    returns = np.zeros(rewards.shape)
    for time, env, learner in reversed(list(np.ndindex(rewards.shape))):
        future = successor_values[time, env, learner]
        if ended[time, env, learner]:
            future = 0
        elif not cut[time, env] and time + 1 < TIME:
            future = (1 - LAMBDA) * future + LAMBDA * returns[time + 1, env, learner]
        returns[time, env, learner] = rewards[time, env, learner] + GAMMA * future
    return returns


@pytest.mark.parametrize("truncation", ["end", "bootstrap"])
def test_with_its_own_reward_each_agent_has_its_own_value_and_advantage(truncation):
    rollouts = list(map(random_rollout, SIZES))
    batch, losses = learned_from(rollouts, ma2rl.PPO(), reward="own", truncation=truncation)
    errors = []
    for task, rollout in enumerate(rollouts):
        outcome, alive = rollout.outcome, rollout.observation.alive
        values, following = (
            MEAN + DEVIATION * scores(NETWORKS.critic, seen)[..., 0]
            for seen in (rollout.observation, rollout.successor)
        )
        over = outcome.done if truncation == "end" else outcome.terminated
        ended = over[..., None] | ~rollout.successor.alive
        returns = lambda_returns(credited(rollout), following, ended, outcome.truncated)[alive]
        advantages = returns - values[alive]

        real = np.s_[:, :, task, : alive.shape[-1]]
        assert_trees_close(batch.value_target[real][alive], (returns - MEAN) / DEVIATION, 1e-4)
        standardised = (advantages - advantages.mean()) / advantages.std()
        assert_trees_close(batch.advantage[real][alive], standardised, 1e-4)
        errors.append(np.square(advantages / DEVIATION).mean() / 2)
    # The dead and the padding weigh nothing, and each task as much as the other.
    assert_trees_close(losses["value_loss"], np.mean(errors), 1e-4)


@pytest.mark.parametrize("reward", ["sum", "own"])
def test_q_lambda_pulls_the_taken_actions_value_to_pengs_target(reward):
    rollouts = list(map(random_rollout, SIZES))
    batch, losses = learned_from(rollouts, ma2rl.QLambda(), reward=reward, truncation="bootstrap")

    def joint(utilities, seen):
        bias = scores(NETWORKS.critic, seen)[..., 0]
        if reward == "own":
            return utilities + bias
        shares = utilities + bias / seen.alive.sum(-1, keepdims=True).clip(1)
        return (seen.alive * shares).sum(-1, keepdims=True)

    errors = []
    for task, rollout in enumerate(rollouts):
        seen, later, outcome = rollout.observation, rollout.successor, rollout.outcome
        rewards, ended = outcome.reward, outcome.terminated[..., None]
        if reward == "own":
            rewards, ended, counted = credited(rollout), ended | ~later.alive, seen.alive
        else:
            rewards, counted = rewards.sum(-1, keepdims=True), np.ones_like(ended)
        best = np.where(later.action_mask, scores(NETWORKS.actor, later), -np.inf).max(-1)
        following = MEAN + DEVIATION * joint(best, later)
        targets = (lambda_returns(rewards, following, ended, outcome.truncated) - MEAN) / DEVIATION
        got = batch.value_target[:, :, task, : counted.shape[-1]]
        assert_trees_close(got[counted], targets[counted], 1e-4)

        actions = rollout.decision.action[..., None]
        taken = np.take_along_axis(scores(NETWORKS.actor, seen), actions, -1)[..., 0]
        errors.append(special.huber(10, joint(taken, seen) - targets)[counted].mean())
    assert_trees_close(losses["value_loss"], np.mean(errors), 1e-4)


@pytest.mark.parametrize(("epsilon", "expected"), [(0, [0, 0, 1, 0]), (0.3, [0.1, 0, 0.8, 0.1])])
def test_exploration_is_among_legal_actions(epsilon, expected):
    policy = epsilon_greedy(np.float32([1, 9, 3, 2]), np.array([1, 0, 1, 1], bool), epsilon)
    assert_trees_close(np.exp(policy.log_probabilities), np.array(expected), 1e-6)
