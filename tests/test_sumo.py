"""`sumo:` tasks, through the commands that a traffic engineer uses."""

import json
import subprocess
import sys
from pathlib import Path

import crossroads
import jax
import numpy as np
import pytest
from browser import open_page
from helpers import command, metrics, train
from PIL import Image

import ma2rl
from ma2rl.envs import identity, make_env
from ma2rl.envs.tasks.sumo import GENERATED_SIZE, LAYOUT
from ma2rl.play.scripts import find_script
from ma2rl.signals import FEATURES
from ma2rl.signals.generator import generate

EXAMPLE = Path(__file__).parents[1] / "examples" / "onnx_signals.py"


@pytest.fixture(scope="module")
def city(tmp_path_factory):
    crossroads.needs_sumo()
    return generate(tmp_path_factory.mktemp("city"), np.random.default_rng(1))


def delay(policy, task):
    (score,) = ma2rl.evaluate(policy, task, 1)
    return score.info["delay"]


def choice(script, shown, other, mask=(True, False, True)):
    """At a signal with two phases, which have these amounts."""
    rows = np.zeros((1, 3, len(FEATURES)))
    rows[0, 1, FEATURES.index("green")] = 1
    for row, amounts in enumerate((shown, other), 1):
        rows[0, row, list(LAYOUT.columns(list(amounts)))] = np.log1p(list(amounts.values()))
    seen = ma2rl.Observation.of_team(rows, True, mask, target_rows=[1, 2])
    return int(find_script(script, LAYOUT).choose(seen, jax.random.key(0))[0])


@pytest.mark.parametrize(
    ("shown", "other", "longest_queue", "max_pressure"),
    [
        ({}, {}, 0, 0),
        ({}, {"due_10": 1}, 2, 2),
        ({"halted": 10}, {"halted": 11}, 0, 0),
        ({"halted": 10, "stalled": 10}, {"halted": 1}, 2, 2),
        ({"halted": 4}, {"halted": 8, "exit_halted": 12}, 2, 0),
        ({"due_5": 1}, {"failed_red": 100}, 2, 2),
    ],
)
def test_what_the_scripts_choose(shown, other, longest_queue, max_pressure):
    assert choice("longest-queue", shown, other) == longest_queue
    assert choice("max-pressure", shown, other) == max_pressure
    assert choice("max-pressure", shown, other, mask=(True, False, False)) == 0


@pytest.mark.parametrize("script", ["fixed", "actuated", "max-pressure"])
def test_a_signals_script_is_refused_elsewhere(script):
    with pytest.raises(ma2rl.InputError, match="plays only sumo tasks"):
        ma2rl.evaluate(f"scripted:{script}", "spread:2")


def test_a_path_names_one_task_however_it_is_spelt():
    assert identity("sumo:./a/../12:00.sumocfg,failed=0") == identity("sumo:12:00.sumocfg")
    assert identity("sumo:01.sumocfg") != identity("sumo:1.sumocfg")


@pytest.mark.parametrize("option", ["failed=30", "reach=far", "interval=0", "max_wait=true"])
def test_a_wrong_option_is_refused_before_sumo_starts(option):
    with pytest.raises(ma2rl.InputError, match=f"option {option.split('=')[0]} must be a number"):
        make_env(f"sumo:absent.sumocfg,{option}")


@pytest.mark.long
def test_the_shipped_policy_beats_the_programs_and_actuated_control_on_a_new_network(city, capsys):
    task = f"sumo:{city},seconds=450"
    assert command("eval", "pretrained:signals", "--tasks", task, "--json") == 0
    (ours,) = json.loads(capsys.readouterr().out)
    assert ours["episodes"] == 5
    assert ours["info"]["delay"] < delay("scripted:actuated", task) < delay("scripted:fixed", task)
    hours = ours["info"]["delay"] * ours["info"]["vehicles"] / 3600
    assert ours["return_mean"] == pytest.approx(-hours, rel=0.05)


@pytest.mark.long
def test_a_fine_tune_replays_as_a_page_and_a_gif(city, tmp_path):
    task = f"sumo:{city},seconds=120,failed=0.3"
    how = {"init_from": "pretrained:signals", "envs": 2, "horizon": 48, "steps": 96, "devices": 1}
    run = train(tmp_path / "run", tasks=[task], **how)
    assert metrics(run)[-1]["train"].popitem()[1]["info"]["delay"] > 0
    for name in ("city.gif", "city.html"):
        assert command("replay", run, "--task", task, "--out", tmp_path / name) == 0
    assert Image.open(tmp_path / "city.gif").n_frames == 41

    with open_page(tmp_path / "city.html") as page:

        def picture():
            return page.evaluate("document.getElementById('map').toDataURL()")

        page.wait_for_selector("#place option:nth-child(9)", state="attached")
        assert str(city.parent) not in page.title()
        assert page.is_visible("#failed")
        pictures = {picture()}
        page.fill("#scrubber", "38")
        page.click("#play")
        page.wait_for_selector("#caption:has-text('2:00')")
        pictures.add(picture())
        page.select_option("#place", index=3)
        pictures.add(picture())
        page.click("#closer")
        assert len(pictures | {picture()}) == 4


@pytest.mark.long
def test_the_onnx_example_needs_no_jax_and_acts_as_the_policy_does(tmp_path):
    path, policy = crossroads.scenario(tmp_path, end=300), ma2rl.load("pretrained:signals")
    policy.export(tmp_path / "signals.onnx")
    code = "import runpy, sys; sys.modules['jax'] = None; sys.argv.pop(0); "
    code += "runpy.run_path(sys.argv[0], run_name='__main__')"
    words = [sys.executable, "-c", code, EXAMPLE, tmp_path / "signals.onnx", path]
    said = subprocess.run(words, capture_output=True, text=True, check=True).stdout

    simulator = make_env(f"sumo:{path}").start()
    seen, memory, outcome = simulator.reset(0), None, None
    while not (outcome and outcome.done):
        masks = {"action_mask": seen.action_mask, "target_rows": seen.target_rows}
        actions, memory = policy.act(seen.entities, seen.visible, memory, **masks)
        seen, outcome = simulator.step(actions)
    simulator.close()
    assert f"delay: {outcome.info['delay']:.2f}\n" in said


@pytest.mark.long
def test_each_generated_episode_has_a_network_of_its_own_in_one_shape():
    crossroads.needs_sumo()
    simulator = make_env("sumo:generated").start()
    first, second, again = (simulator.reset(seed) for seed in (1, 2, 1))
    simulator.close()
    assert first.present.shape == second.present.shape == GENERATED_SIZE[:2]
    assert (first.present != second.present).any()
    np.testing.assert_equal(first.entities, again.entities)


@pytest.mark.long
def test_mistakes_get_one_line(city, tmp_path, capfd):
    out = tmp_path / "data"
    assert command("record", "scripted:actuated", "--tasks", f"sumo:{city}", "--out", out) != 0
    assert command("eval", "scripted:fixed", "--tasks", f"sumo:{tmp_path}/absent.sumocfg") != 0
    first, second = capfd.readouterr().err.splitlines()
    assert "has no actions to record" in first
    assert "There is no file" in second
