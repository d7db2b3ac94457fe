"""One sampled agent must stand for its team: it is alive, and no mean is moved."""

import jax
import numpy as np
import pytest

from ma2rl.backend.runtime import jit
from ma2rl.core.types import Decision, Observation
from ma2rl.learners.base import Batch, Inputs
from ma2rl.learners.subsampling import of_agents, sample_agents

# Each agent's steps of life, in each chunk.
LIVES = np.array([[3, 3, 3, 3, 3, 3], [3, 1, 0, 2, 0, 0], [0, 0, 0, 0, 3, 0], [0, 0, 0, 0, 0, 0]])
ALIVE = np.arange(3)[:, None, None] < LIVES
KEYS = jax.random.split(jax.random.key(0), 20_000)


def test_only_the_living_are_drawn():
    drawn = np.asarray(jax.vmap(lambda key: sample_agents(key, ALIVE))(KEYS[:200]))
    assert [set(each) for each in drawn.T[:3]] == [set(np.flatnonzero(x)) for x in LIVES[:3]]


def test_an_agents_loss_is_the_teams_on_average():
    marks, rows = np.random.default_rng(0).uniform(1, 2, ALIVE.shape), ALIVE[..., None]
    seen = Observation(marks[..., None, None], rows, rows, rows, rows, ALIVE, state=marks)
    inputs, decision = Inputs(seen, marks, None), Decision(marks[:1], None, marks, marks)
    batch = jax.device_put(Batch(inputs, decision, ALIVE[..., 0], 1.0 * ALIVE, None, None))

    def loss(batch):
        seen, made = batch.inputs.observation, batch.decision
        terms = made.action * made.memory * seen.entities[..., 0, 0] * seen.state[..., -1:]
        return batch.mean_over_agents(terms)

    drawn = jit(jax.vmap(lambda key: loss(of_agents(batch, sample_agents(key, ALIVE)))))(KEYS)
    assert np.std(drawn) > 0.1
    assert np.mean(drawn) == pytest.approx(float(loss(batch)), rel=0.005)
