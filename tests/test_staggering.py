"""Long episodes do not stay in step."""

import jax
import jax.numpy as jnp
import lamps
import numpy as np
import pytest
from helpers import metrics

import ma2rl
from ma2rl.backend.placement import SHARED, Placement
from ma2rl.training.staggering import to_abandon

LENGTH = 400


def ages_at_the_first_end(length, envs=2048, horizon=32):
    def draw(key, elapsed, since_start):
        return to_abandon(jax.random.wrap_key_data(key), elapsed, since_start, horizon, envs)

    program, ages = Placement(1, 1).jit(draw, (SHARED,) * 3, SHARED), np.zeros((1, envs), "f4")
    for clock in range(0, length - horizon, horizon):
        ages = (ages + horizon) * ~np.asarray(
            program(np.uint32([[0, clock]]), ages, 0 * ages + clock)
        )
    return ages[0]


def test_ages_are_spread_evenly_when_the_first_episode_ends():
    ages = ages_at_the_first_end(4000)
    assert ages[0] == ages.max()
    np.testing.assert_allclose(np.quantile(ages, [0.1, 0.5, 0.9]), [400, 2000, 3600], atol=200)


def test_short_episodes_are_left_alone():
    assert np.ptp(ages_at_the_first_end(150)) == 0


class Clock(ma2rl.Env):
    """It pays 1 at every step."""

    layout, size = ma2rl.Layout("clock", ("time",), ("a", "b")), ma2rl.Size(agents=1, rows=1)

    def reset(self, key):
        return 0

    def observe(self, key, state):
        return ma2rl.Observation.of_team(jnp.full((1, 1, 1), state), True)

    def step(self, key, state, actions):
        return state + 1, ma2rl.Outcome(1.0, False, state + 1 == LENGTH, False)


class HostClock(lamps.Team):
    def step(self, actions):
        seen, *_ = super().step(actions)
        return seen, 1.0, False, self.game.time == LENGTH, {}


def batched_clock():
    from gymnasium.vector import SyncVectorEnv

    return SyncVectorEnv([HostClock] * 16)


@pytest.mark.long
@pytest.mark.parametrize(
    ("task", "stagger"),
    [("Clock", True), ("HostClock", True), ("batched_clock", True), ("Clock", False)],
)
def test_episodes_end_in_many_updates_and_every_return_is_whole(task, stagger, tmp_path):
    settings = {"envs": 16, "epochs": 1, "minibatches": 2, "stagger": stagger, "in_process": True}
    task = f"test_staggering:{task}"
    ma2rl.train(task, steps=16 * 2 * LENGTH, out=tmp_path, progress=False, **settings)
    ended = [own for line in metrics(tmp_path) if (own := line["train"][task])["episodes"]]
    assert {own["return_mean"] for own in ended} == {LENGTH}
    assert len(ended) >= 6 if stagger else len(ended) == 2
