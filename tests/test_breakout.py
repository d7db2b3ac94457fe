"""`--breakout`: when a losing team is paid for its entropy, and that the pay is no score."""

import numpy as np
import pytest
from helpers import TINY, assert_trees_close, metrics, weights

import ma2rl
from ma2rl.objectives.returns import Tally
from ma2rl.training import breakout
from ma2rl.training.breakout import FIRST_PAY, LAST_PAY, Breakout


def followed(win_rates, has_wins=True, rewards=(0.0, 0.1, 1.0)):
    """At each update of a run in which one task has these win rates, and advantages spread by 2:
    the pay, and the update whose weights stand for the run."""
    state, done = Breakout.blank(1, np.zeros(())), np.array([[False], [False], [True]])
    outcome = ma2rl.Outcome(np.float32(rewards)[:, None], done, done, done)
    for update, rate in enumerate(win_rates):
        weights = np.array(float(update))
        state = state.before(
            update, len(win_rates), np.full(1, 2.0), np.array([has_wins]), weights, 64
        )
        pay = state.pay(update)[0]
        state = state.after(Tally(np.full(1, 3.0), np.zeros(1), np.full(1, 3 * rate)), [outcome])
        yield pay, state.better_of(weights + 1)


def pays(*arguments, **keywords):
    return np.array([pay for pay, _ in followed(*arguments, **keywords)])


@pytest.mark.parametrize("step_cost", [0, -0.01])
def test_there_is_none_where_only_the_end_of_an_episode_tells(step_cost):
    assert not pays(np.full(1000, 0.3), rewards=(step_cost, step_cost, 1)).any()


@pytest.mark.parametrize(("recovery", "caught_up"), [(0.9, 353), (0.2, 1000)])
def test_the_policy_from_before_stands_until_the_team_wins_as_much_again(recovery, caught_up):
    rates = np.repeat([0.3, 0, recovery], [100, 250, 650])
    standing = [int(weights) for _, weights in followed(rates)]
    # 576 wins of 1,920 vouch for 0.275, which 0.9 (1 - 0.9^n) passes at n = 4.
    assert standing == [*range(1, 101), *[100] * (caught_up - 100), *range(caught_up + 1, 1001)]


def test_a_lucky_win_does_not_hold_a_run_back():
    standing = [int(weights) for _, weights in followed((np.arange(1000) == 99) / 192)]
    assert standing == [*range(1, 1001)]


def test_a_team_that_never_wins_gets_breakouts_until_late_in_the_run():
    paid = pays(np.zeros(1000))
    assert np.flatnonzero(paid).tolist() == [*range(100, 300), *range(400, 600)]
    assert paid[[100, 299]] == pytest.approx([2 * FIRST_PAY, 2 * LAST_PAY], rel=0.02)


def test_there_is_none_for_a_team_that_wins_a_task_without_wins_or_a_short_run():
    assert not pays(np.full(1000, 0.6)).any()
    assert not pays(np.zeros(1000), has_wins=False).any()
    assert not pays(np.zeros(400)).any()


def test_the_pay_ends_soon_after_the_team_begins_to_win():
    assert 150 < np.flatnonzero(pays(np.arange(1000) >= 150)).max() < 170


def test_the_pay_reaches_the_critic_and_no_score_and_the_run_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr(breakout, "PATIENCE", 10)
    monkeypatch.setattr(breakout, "LENGTH", 10)

    def run(name, first_pay, **more):
        monkeypatch.setattr(breakout, "FIRST_PAY", first_pay)
        how = TINY | {"algo": "asn", "steps": 32 * 30, "breakout": True, "progress": False}
        ma2rl.train("smax:1m_vs_3m", out=tmp_path / name, **how, **more)
        return metrics(tmp_path / name)

    slight, rich = run("slight", 0.05), run("rich", 50.0)
    for ours, theirs in zip(slight[:11], rich[:11], strict=True):
        assert ours["train"] == theirs["train"]
    assert slight[9]["value_loss"] == rich[9]["value_loss"]
    assert slight[10]["value_loss"] != rich[10]["value_loss"]
    assert all((each["return_mean"] or 0) < 1 for x in rich for each in x["train"].values())

    run("broken", 50.0, callback=lambda update: update.steps >= 32 * 14)
    run("broken", 50.0)
    assert_trees_close(weights(tmp_path / "broken"), weights(tmp_path / "rich"))
