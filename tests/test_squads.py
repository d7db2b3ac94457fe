"""A squad must stand for its team: every agent gets its turn, and no mean is moved."""

import jax
import numpy as np
import pytest
from helpers import assert_trees_close

from ma2rl import PPO, QLambda
from ma2rl.backend.runtime import jit
from ma2rl.core.settings import LearnSettings
from ma2rl.core.trees import take
from ma2rl.core.types import Decision, Observation
from ma2rl.objectives.base import Batch, Recipe
from ma2rl.objectives.schedule import schedule
from ma2rl.objectives.squads import draw_squads, narrowed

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
    return Batch(seen, decision, marks[:1], marks, done, *[learned] * 3, value_weight, 1.0 * alive)


def test_the_living_take_turns_and_the_dead_only_fill_places():
    squads = jax.device_get(draw_squads(KEY, ALIVE, SQUAD, passes=3))
    turns = (squads.members[..., None] == np.arange(AGENTS)).sum((0, 2))
    assert turns[0].tolist() == [1] * AGENTS
    assert turns[1].tolist() == [2, 2, 0, 2, 0, 0]
    assert turns[2, 4] == 3
    assert (squads.members[..., 0] != squads.members[..., 1]).all()
    assert (squads.stands_for == [3, 1.5, 1, 1]).all()


@pytest.mark.parametrize("learners", [1, AGENTS])
def test_a_squads_loss_is_the_teams_on_average(learners):
    batch = jax.device_put(batch_of(ALIVE, learners))

    def losses(batch):
        gains = batch.decision.action * batch.observation.entities[..., 0, 0] * batch.advantage
        gains *= batch.decision.memory * batch.observation.state[..., -1:]
        return batch.per_living_agent(gains), batch.per_learner(batch.value * batch.value_target)

    def of_a_squad(key):
        squads = take(draw_squads(key, ALIVE, SQUAD, passes=2), 1)
        return losses(narrowed(batch, squads, by_agent=learners > 1))

    drawn = jit(jax.vmap(of_a_squad))(jax.random.split(KEY, 20_000))
    assert np.std(drawn[0]) > 0.1
    assert_trees_close(jax.tree.map(np.mean, drawn), losses(batch), 0.005)


def test_each_epoch_of_an_update_has_other_agents_of_a_chunk():
    settings = LearnSettings(envs=4, horizon=3, chunk=3, epochs=3, minibatches=2, squad=SQUAD)
    batch = batch_of(np.ones((TIME, 4, 1, AGENTS), bool), learners=1)
    chunks, (squads,), _ = jit(lambda key: schedule(Recipe(settings, PPO()), [batch], key))(KEY)
    for chunk in range(4):
        assert sorted(squads.members[chunks == chunk].ravel().tolist()) == list(range(AGENTS))


def test_a_sum_over_the_team_and_a_clipped_value_need_all_of_it():
    settings = LearnSettings(squad=SQUAD)
    assert [Recipe(settings, PPO()).squad_size(agents) for agents in (1, 2, 9)] == [1, 2, 2]
    assert Recipe(settings, PPO(clip_value=True)).squad_size(9) == 9
    assert Recipe(settings, QLambda()).squad_size(9) == 9
    assert Recipe(LearnSettings(squad=0), PPO()).squad_size(9) == 9
