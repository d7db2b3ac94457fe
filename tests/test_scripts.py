import jax
import numpy as np
import pytest
from playing import evaluator

from ma2rl.core.types import Observation
from ma2rl.envs import make_env
from ma2rl.envs.tasks.spread import LAYOUT, SpreadState
from ma2rl.play.scripts import find_script

KEY = jax.random.key(0)


# Mean returns of separately written scripts. The project's claims are measured against these.
@pytest.mark.parametrize(
    ("script", "agents", "expected"),
    [("random", 3, -218), ("nearest", 4, -262), ("greedy", 2, -70.7), ("greedy", 6, -302.6)],
)
def test_scores_are_within_three_percent_of_the_yardsticks(script, agents, expected):
    with evaluator(make_env(f"spread:{agents}")) as play:
        episodes = play(find_script(script, LAYOUT), episodes=4096, seed=0)
    assert episodes.returns.mean() == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(
    ("script", "moves"), [("nearest", ["right", "left"]), ("greedy", ["down", "left"])]
)
def test_only_greedy_leaves_a_landmark_to_the_closer_agent(script, moves):
    # The scripts read the true state, so a sight of 0 must not matter.
    env, player = make_env("spread:2,sight=0"), find_script(script, LAYOUT)
    agents, landmarks = np.array([[0, 0], [1.1, 0]]), np.array([[0.6, 0], [0, -1]])
    state = SpreadState(agents, np.zeros((2, 2)), landmarks, 0)
    decision, _, _ = jax.jit(lambda: player(env.observe(KEY, state), None, KEY))()
    assert [LAYOUT.own_actions[action] for action in decision.action.tolist()] == moves


def test_random_is_uniform_over_legal_actions():
    legal = np.array([True, False, True, False, True])
    crowd = Observation.of_team(np.zeros((6000, 1, 1)), True, legal)
    decision, _, _ = find_script("random", LAYOUT)(crowd, None, KEY)
    shares = np.bincount(decision.action, minlength=5) / 6000
    assert not shares[~legal].any()
    np.testing.assert_allclose(shares[legal], 1 / 3, atol=0.03)
