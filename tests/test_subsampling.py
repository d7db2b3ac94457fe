"""A sample of agents must stand for its team: each gets its turn, and no mean is moved."""

import jax
import numpy as np
import pytest
from helpers import assert_trees_close

from ma2rl import PPO, QLambda
from ma2rl.backend.runtime import jit
from ma2rl.core.settings import LearnSettings
from ma2rl.core.trees import take
from ma2rl.core.types import Decision, Observation, Size
from ma2rl.learners.base import Batch, Inputs, UpdateConfig
from ma2rl.learners.groups import Group
from ma2rl.learners.sgd import minibatches
from ma2rl.learners.subsampling import of_agents, sample_agents

TIME, AGENTS, SQUAD = 3, 6, 2
# Each agent's steps of life, in each chunk.
LIVES = np.array([[3, 3, 3, 3, 3, 3], [3, 1, 0, 2, 0, 0], [0, 0, 0, 0, 3, 0], [0, 0, 0, 0, 0, 0]])
ALIVE = np.arange(TIME)[:, None, None] < LIVES
KEY = jax.random.key(0)


def batch_of(alive, learners):
    """Every array with the axis `agent` holds a number of its own for each agent's step."""
    marks = np.random.default_rng(0).uniform(1, 2, alive.shape).astype(np.float32)
    rows, learned = alive[..., None], marks[..., :learners]
    seen = Observation(marks[..., None, None], rows, rows, rows, rows, alive, state=marks)
    value_weight = alive if learners > 1 else alive.any(-1, keepdims=True)
    decision, done = Decision(marks[:1], None, marks, marks), alive[..., 0]
    known = Inputs(seen, marks, None), decision, done, 1.0 * alive, value_weight, None
    return Batch(*known, False, marks[:1], *[learned] * 3)


def test_the_living_take_turns_and_the_dead_only_fill_places():
    squads = jax.device_get(sample_agents(KEY, ALIVE, SQUAD, epochs=3))
    turns = (squads.members[..., None] == np.arange(AGENTS)).sum((0, 2))
    assert turns[0].tolist() == [1] * AGENTS
    assert turns[1].tolist() == [2, 2, 0, 2, 0, 0]
    assert turns[2, 4] == 3
    assert (squads.members[..., 0] != squads.members[..., 1]).all()
    assert (squads.stands_for == [3, 1.5, 1, 1]).all()


@pytest.mark.parametrize("learners", [1, AGENTS])
def test_a_squads_loss_is_the_teams_on_average(learners):
    batch = jax.device_put(batch_of(ALIVE, learners))
    config = UpdateConfig(LearnSettings(reward="own" if learners > 1 else "mean"), PPO(), {})

    def losses(batch):
        gains = (
            batch.decision.action * batch.inputs.observation.entities[..., 0, 0] * batch.advantage
        )
        gains *= batch.decision.memory * batch.inputs.observation.state[..., -1:]
        return batch.mean_over_agents(gains), batch.mean_over_learners(
            batch.value * batch.value_target
        )

    def of_a_squad(key):
        squads = take(sample_agents(key, ALIVE, SQUAD, epochs=2), 1)
        return losses(of_agents(config, batch, squads))

    drawn = jit(jax.vmap(of_a_squad))(jax.random.split(KEY, 20_000))
    assert np.std(drawn[0]) > 0.1
    assert_trees_close(jax.tree.map(np.mean, drawn), losses(batch), 0.005)


def test_each_epoch_of_an_update_has_other_agents_of_a_chunk():
    settings = LearnSettings(envs=4, horizon=3, chunk=3, epochs=3, minibatches=2, squad=SQUAD)
    batch = batch_of(np.ones((TIME, 4, 1, AGENTS), bool), learners=1)
    config = UpdateConfig(settings, PPO(), {}, groups=(Group((0,), Size(AGENTS, 1)),))
    chunks, (squads,), _ = jit(lambda batch: minibatches(config, [batch], KEY, 3, SQUAD))(batch)
    for chunk in range(4):
        assert sorted(squads.members[chunks == chunk].ravel().tolist()) == list(range(AGENTS))


def test_a_sum_over_the_team_and_a_clipped_value_need_all_of_it():
    learners = PPO(), PPO(clip_value=True), QLambda()
    assert [each.subsamples_agents for each in learners] == [True, False, False]
