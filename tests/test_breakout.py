"""`--breakout`: when a losing team gets an entropy bonus, and that the bonus is no score."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import TINY, assert_trees_close, metrics, train, weights
from skirmish import quick_jit

import ma2rl
from ma2rl.core.settings import LearnSettings
from ma2rl.learners import breakout
from ma2rl.learners.base import UpdateConfig
from ma2rl.learners.breakout import FIRST_BONUS, LAST_BONUS, Breakout


def followed(win_rates, has_wins=True, rewards=(0.0, 0.1, 1.0), steps_per_update=2048):
    """At each update of a run in which one task has these win rates, and advantages deviate by 2:
    the bonus, and the update whose weights stand for the run."""
    counts = {
        "steps_per_update": steps_per_update,
        "total_steps": steps_per_update * len(win_rates),
    }
    config, done = UpdateConfig(LearnSettings(), ma2rl.PPO(), {}, **counts), np.arange(3) == 2
    outcome = ma2rl.Outcome(np.float32(rewards)[:, None], *[done[:, None]] * 3)

    def step(state, given):
        update, rate = given
        state = state.before(config, update, jnp.full(1, 2.0 * has_wins), update)
        bonus, episodes = state.bonus(config, update)[0], np.full(1, 192.0)
        state = state.after(config, rate * episodes, episodes, [outcome])
        return state, (bonus, jnp.where(state.behind, state.kept, update + 1))

    given = np.arange(len(win_rates)), np.float32(win_rates)
    return quick_jit(lambda: jax.lax.scan(step, Breakout.initial(1, np.int32(0)), given)[1])()


def bonuses(*arguments, **keywords):
    return followed(*arguments, **keywords)[0]


@pytest.mark.parametrize("step_cost", [0, -0.01])
def test_there_is_none_where_only_the_end_of_an_episode_tells(step_cost):
    assert not bonuses(np.full(1000, 0.3), rewards=(step_cost, step_cost, 1)).any()


@pytest.mark.parametrize(("recovery", "caught_up"), [(0.9, 353), (0.2, 1000)])
def test_the_policy_from_before_stands_until_the_team_wins_as_much_again(recovery, caught_up):
    rates = np.repeat([0.3, 0, recovery], [100, 250, 650])
    standing = followed(rates)[1].tolist()
    # 576 wins of 1,920 vouch for 0.275, which 0.9 (1 - 0.9^n) passes at n = 4.
    assert standing == [*range(1, 101), *[100] * (caught_up - 100), *range(caught_up + 1, 1001)]


def test_a_lucky_win_does_not_hold_a_run_back():
    standing = followed((np.arange(1000) == 99) / 192)[1].tolist()
    assert standing == [*range(1, 1001)]


def test_a_team_that_never_wins_gets_breakouts_until_late_in_the_run():
    paid = bonuses(np.zeros(1000))
    assert np.flatnonzero(paid).tolist() == [*range(100, 300), *range(400, 600)]
    assert paid[[100, 299]] == pytest.approx([2 * FIRST_BONUS, 2 * LAST_BONUS], rel=0.02)


def test_it_takes_as_many_steps_with_twenty_times_the_environments():
    paid = bonuses(np.zeros(50), steps_per_update=20 * 2048)
    assert np.flatnonzero(paid).tolist() == [*range(5, 15), *range(20, 30)]


def test_there_is_none_for_a_team_that_wins_a_task_without_wins_or_a_short_run():
    assert not bonuses(np.full(1000, 0.6)).any()
    assert not bonuses(np.zeros(1000), has_wins=False).any()
    assert not bonuses(np.zeros(400)).any()


def test_the_bonus_ends_soon_after_the_team_begins_to_win():
    assert 150 < np.flatnonzero(bonuses(np.arange(1000) >= 150)).max() < 170


@pytest.fixture
def early(retrace):
    """A breakout from the tenth of `TINY`'s updates to the twentieth."""
    retrace(breakout, "PATIENCE", 320)
    retrace(breakout, "LENGTH", 320)


@pytest.mark.usefixtures("early")
@pytest.mark.long
def test_the_bonus_reaches_the_critic_and_no_score_and_the_run_resumes_exactly(tmp_path, retrace):
    def run(name, **more):
        how = TINY | {"algo": "asn", "steps": 32 * 30, "breakout": True, "progress": False}
        ma2rl.train("smax:1m_vs_3m", out=tmp_path / name, **how, **more)
        return metrics(tmp_path / name)

    slight = run("slight")
    retrace(breakout, "FIRST_BONUS", 50.0)
    rich = run("rich")
    for ours, theirs in zip(slight[:11], rich[:11], strict=True):
        assert ours["train"] == theirs["train"]
    assert slight[9]["value_loss"] == rich[9]["value_loss"]
    assert slight[10]["value_loss"] != rich[10]["value_loss"]
    assert all((each["return_mean"] or 0) < 1 for x in rich for each in x["train"].values())

    run("broken", callback=lambda update: update.steps >= 32 * 14)
    run("broken")
    assert_trees_close(weights(tmp_path / "broken"), weights(tmp_path / "rich"))


@pytest.mark.usefixtures("early")
@pytest.mark.parametrize("task", ["toy:hopeless", "zoo:Pick"])
@pytest.mark.long
def test_perturbed_play_is_on_policy_and_in_no_score(task, tmp_path, with_toys):
    """With one gradient step, an update's metrics are its first minibatch's."""
    how = TINY | {"minibatches": 1, "clip": 1e-4, "horizon": 12, "steps": 48 * 21}
    lines = metrics(train(tmp_path, tasks=task, algo="asn", in_process=True, **how))
    assert [line["clip_fraction"] for line in lines] == [0] * 21
    episodes = [line["train"][task]["episodes"] for line in lines]
    assert episodes == [16] * 7 + [8] * 7 + [16] * 7
    for score in (line["train"][task] for line in lines if task.startswith("toy")):
        assert score["info"]["return"] == pytest.approx(score["return_mean"])
    assert lines[7]["entropy"] < 0.9 * lines[6]["entropy"]
