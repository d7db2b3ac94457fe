"""`--breakout`: when a losing team is paid for its entropy, and that the pay is no score."""

import numpy as np
import pytest
from helpers import TINY, assert_trees_close, metrics, weights

import ma2rl
from ma2rl.objectives.returns import Tally
from ma2rl.training import breakout
from ma2rl.training.breakout import FIRST_PAY, LAST_PAY, Breakout


def pays(win_rates, has_wins=True):
    """At each update of a run in which one task has these win rates, and advantages spread by 2."""
    state, paid = Breakout.blank(1), []
    for update, rate in enumerate(win_rates):
        state = state.before(update, len(win_rates), np.full(1, 2.0), np.array([has_wins]))
        paid.append(state.pay(update)[0])
        state = state.after(Tally(np.full(1, 3.0), np.zeros(1), np.full(1, 3 * rate)))
    return np.array(paid)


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
