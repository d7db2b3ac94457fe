"""What every JAX environment promises the trainer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toys

from ma2rl import Output
from ma2rl.backend.runtime import jit
from ma2rl.core.settings import LearnSettings
from ma2rl.envs import make_env
from ma2rl.play.acting import Actor
from ma2rl.training.rollout import KEYS_PER_STEP, initial_runners
from ma2rl.training.rollout import rollout as collect

ENVS, HORIZON = 3, 104  # Longer than any episode
TASKS = [
    "spread:1",
    "spread:4,sight=0.9,flicker=0.3",
    "smax:smacv2_2_units,sight=0.5",
    "lbf:2s-7x7-2p-3f",
    "rware:tiny-2ag,time_limit=40",
]
PACKAGES = {"smax": "jaxmarl", "lbf": "jumanji", "rware": "jumanji"}


class Uniform(toys.Recurrent):
    """Plays any legal action, and has a memory to be cleared."""

    def decide(self, view, percept, recalled, noise):
        return Output(jnp.zeros(len(self.head.bias)))


@pytest.fixture(scope="module", params=TASKS)
def played(request):
    if package := PACKAGES.get(request.param.partition(":")[0]):
        pytest.importorskip(package)
    env = make_env(request.param)
    actions = len(env.layout.own_actions) + env.size.targets
    network = Uniform(len(env.layout.features), actions, np.random.default_rng(0))
    actor = Actor(network, None, env.layout, sample=True)
    settings = LearnSettings(horizon=HORIZON, chunk=1, truncation="bootstrap")
    keys = jax.random.split(jax.random.key(0), (ENVS, KEYS_PER_STEP, HORIZON))
    play = jit(lambda runners, keys: collect(env, settings, actor, runners, keys))
    _, rollout = play(initial_runners(env, actor, ENVS), keys)
    return env, jax.device_get(rollout)


def test_shapes_follow_the_layout_and_size(played):
    env, rollout = played
    agents, rows, targets = env.size
    seen, team = rollout.observation, (HORIZON, ENVS, agents)
    assert seen.entities.shape == (*team, rows, len(env.layout.features))
    assert seen.visible.shape == seen.present.shape == (*team, rows)
    assert seen.action_mask.shape == (*team, len(env.layout.own_actions) + targets)
    assert seen.target_rows.shape == (*team, targets)
    assert env.layout.targeted == (targets > 0)
    assert ((seen.target_rows > 0) & (seen.target_rows < rows)).all()
    assert seen.entities.dtype == rollout.outcome.reward.dtype == np.float32


def test_rows_are_of_moderate_size_and_row_zero_is_the_agent(played):
    env, rollout = played
    seen = rollout.observation
    own = seen.entities[seen.alive][..., env.layout.features.index("self")]
    assert np.abs(seen.entities).max() < 50
    assert seen.visible[seen.alive][:, 0].all()
    assert (own == (np.arange(env.size.rows) == 0)).all()


def test_only_legal_actions_are_played_and_only_visible_rows_are_targets(played):
    env, rollout = played
    seen, own_actions = rollout.observation, len(env.layout.own_actions)
    assert np.take_along_axis(seen.action_mask, rollout.decision.action[..., None], -1).all()
    targets_in_sight = np.take_along_axis(seen.visible, seen.target_rows, -1)
    assert (targets_in_sight >= seen.action_mask[..., own_actions:]).all()


def test_every_episode_ends_in_one_way(played):
    env, rollout = played
    outcome = rollout.outcome
    assert outcome.done.any(0).all()
    assert not (outcome.terminated & outcome.truncated).any()
    assert (outcome.won <= (outcome.terminated & env.has_wins)).all()
    assert np.isfinite(outcome.reward).all()


def test_the_final_state_is_kept_and_the_next_episode_starts_afresh(played):
    _, rollout = played
    done = rollout.outcome.done[:-1]
    led_to, following = rollout.successor.entities[:-1], rollout.observation.entities[1:]
    continues = np.isclose(led_to, following, atol=1e-5).all((2, 3, 4))
    remembers = rollout.decision.memory[1:].any((2, 3))
    np.testing.assert_array_equal(continues, ~done)
    np.testing.assert_array_equal(remembers, ~done)

    starts = [*rollout.observation.entities[0], *following[done]]
    assert len({start.tobytes() for start in starts}) == len(starts)
