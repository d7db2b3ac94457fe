import json
import re
import sys
import tomllib
from pathlib import Path

import pytest
from helpers import command, flags, python

from ma2rl.cli.commands import COMMANDS, parse
from ma2rl.envs import make_env
from ma2rl.play.evaluate import Score
from ma2rl.training import loop, scoring
from ma2rl.training.callbacks import Update
from ma2rl.training.progress import progress_bar
from ma2rl.training.settings import BUILT_IN_FIELDS


@pytest.fixture(autouse=True)
def empty_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cwd")
    monkeypatch.chdir(folder)
    return folder


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("trian", "trian"),
        ("train", "task"),
        ("train --tasks spred:3", "Did you mean 'spread'"),
        ("train --tasks spread", "family:name"),
        ("train --tasks spread:three", "number of agents"),
        ("train --tasks spread:0", "from 1 to"),
        ("train --tasks spread:99999999", "from 1 to"),
        ("train --tasks spread:1000 --envs 65536", "GiB"),
        ("train --tasks spread:3,site=1", "Did you mean 'sight'"),
        ("train --tasks spread:3,sight", "key=value"),
        ("train --tasks spread:3,sight=far", "sight must be a number"),
        ("train --tasks spread:3,sight=nan", "sight must be a number"),
        ("train --tasks spread:3,flicker=80", "from 0 to 1"),
        ("train --tasks spread:3,sight=1,sight=2", "twice"),
        ("train --tasks spread:3 spread:3", "twice"),
        ("train --tasks spread:3,sight=1 spread:03,flicker=0,sight=1.0", "twice"),
        ("train --tasks spread:3,spread:6", "put spaces between them"),
        ("eval scripted:random --tasks spread:3, spread:6", "put spaces between them"),
        ("check-env spread:3;spread:6", "put spaces between them"),
        ("train --tasks spread:3 --seeds 0,1,2", "--seeds 0 1 2"),
        ("train --tasks spread:3 --steps 500.000", "as in 500000"),
        ("eval scripted:random --tasks spread:3 --episodes 1.000", "as in 1000"),
        ("train --tasks spread:3 --tasks spread:6", "--tasks is given twice"),
        ("train --tasks spread:3 --eval-tasks a:b --eval_tasks=a:c", "--eval-tasks is given twice"),
        ("eval scripted:random --tasks spread:3 --tasks spread:6", "--tasks is given twice"),
        ("report . --threshold 1 --threshold 2", "--threshold is given twice"),
        ("train --tasks spread:3,time_limit=0", "time_limit must be a number from 1"),
        ("train --tasks spread:3,reveal=0.5", "reveal must be true or false"),
        ("train --tasks spread:3,blackout=1.5", "whole number of steps"),
        ("train --tasks spread:3,time_limit=2.5", "whole number of steps"),
        ("train --tasks smax:2s3x", "line-up '2s3x'"),
        ("train --tasks smax:2s3z,drift=0.5", "option 'drift'"),
        ("train --tasks spread:3 --eval-tasks spred:4", "Did you mean 'spread'"),
        ("train --tasks spread:3 --algo ma2lr", "Did you mean 'ma2rl'"),
        ("train --tasks spread:3 --preset papr", "Did you mean 'paper'"),
        ("train --tasks spread:3 --lr 1e-3", "Did you mean '--learning-rate'"),
        ("train --tasks spread:3 --stepz 5", "'--stepz'. Did you mean '--steps'"),
        ("train --tasks spread:3 --stepz 5 --out run", "'stepz'. Did you mean 'steps'"),
        ("train --tasks spread:3 --width 0 --out run", "width must be"),
        ("train --tasks spread:3 --steps many", "steps must be a whole number"),
        ("train --tasks spread:3 --seed 1 --seeds 2 3", "not both"),
        ("train --tasks spread:3 --config absent.toml", "absent.toml"),
        ("train --tasks spread:3 --init-from absent", "no policy at absent"),
        ("eval absent --tasks spread:3", "no policy at absent"),
        ("eval ~nobody-at-all/run --tasks spread:3", "no policy at ~nobody-at-all"),
        ("train --tasks spread:3 --config ~nobody-at-all/a.toml", "Cannot read"),
        ("report ~nobody-at-all/study", "is not a folder"),
        ("eval scripted:gready --tasks spread:3", "Did you mean 'greedy'"),
        ("eval scripted:greedy --tasks toy:wage", "only spread"),
        ("eval scripted:greedy --tasks spread:3 --episodes 0", "episodes must be"),
        ("eval scripted:greedy", "--tasks"),
    ],
)
@pytest.mark.usefixtures("with_toys")
def test_a_mistake_exits_2_names_its_cause_and_writes_nothing(line, cause, capsys, empty_folder):
    assert command(*line.split()) == 2
    out, err = capsys.readouterr()
    assert cause in err
    assert not out
    assert not list(empty_folder.iterdir())


def test_a_missing_extra_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "jaxmarl", None)
    assert command("train", "--tasks", "jaxmarl:MPE_simple_v3") == 2
    assert "[jaxmarl]" in capsys.readouterr().err


@pytest.mark.usefixtures("with_toys")
def test_a_policy_is_refused_on_another_family(untrained_file, capsys, empty_folder):
    assert command("eval", untrained_file, "--tasks", "toy:wage") == 2
    assert re.search(r"toy family.*spread", capsys.readouterr().err)
    assert not list(empty_folder.iterdir())


def test_flags_reach_the_run_and_leave_the_rest_to_the_file(monkeypatch, capsys, empty_folder):
    runs = []
    monkeypatch.setattr(loop, "train", lambda settings, *_, **__: runs.append(settings))
    (empty_folder / "mine.toml").write_text('tasks = ["spread:4"]\nclip_value = true\nseed = 9')
    assert command("train", "--config", "mine.toml", "--seed", 0, "--steps", "2M") == 0

    (settings,) = runs
    assert (settings.run.seed, settings.run.steps, settings.own["clip_value"]) == (0, 2e6, True)
    assert capsys.readouterr().out == "runs/ma2rl-spread-4-seed0\n"


def test_every_setting_is_a_flag(capsys):
    assert command("train", "--help") == 0
    offered = set(re.findall(r"--([\w-]+)", capsys.readouterr().out))
    assert {name.replace("_", "-") for name in BUILT_IN_FIELDS} <= offered


def test_the_help_opens_with_the_common_flags_and_groups_the_rest_by_owner(capsys):
    assert command("train", "--help") == 0
    _, *parts = re.split(r"(?:(\w[\w-]*) )?options", capsys.readouterr().out)
    groups = {
        title: re.findall(r"^\W*? --(\w[\w-]*)", text, re.MULTILINE)
        for title, text in zip(parts[::2], parts[1::2], strict=True)
    }
    assert next(iter(groups.values()))[:3] == ["tasks", "steps", "algo"]
    assert groups["ppo"] == ["clip", "clip-value", "entropy-weight", "breakout"]
    assert groups["updet"] == ["memory-token"]


PLUG_IN = """
import dataclasses, ma2rl

@dataclasses.dataclass(frozen=True)
class Settings:
    lean_by: float = ma2rl.setting(0.0, "How far to lean.", low=-1)
    upright: bool = False

LEANING = ma2rl.Algorithm("leaning", print, settings=Settings)
"""


def test_a_plug_ins_settings_are_flags_with_help(monkeypatch, capsys, empty_folder):
    runs = []
    monkeypatch.setattr(loop, "train", lambda settings, *_: runs.append(settings))
    (empty_folder / "mine.py").write_text(PLUG_IN)
    assert command("train", "--algo=mine.py:LEANING", "--help") == 0
    assert re.search(r"--lean-by X +How far to lean", capsys.readouterr().out)

    line = "train --upright --algo mine.py:LEANING --lean-by -0.5 --tasks spread:2"
    assert command(*line.split()) == 0
    assert (runs[0].own["lean_by"], runs[0].own["upright"]) == (-0.5, True)


def test_every_setting_of_the_first_release_is_still_a_flag(monkeypatch):
    monkeypatch.setattr(loop, "train", lambda *_: None)
    config = Path(__file__).parent / "fixtures" / "format-1" / "run" / "config.toml"
    released = tomllib.loads(config.read_text())
    del released["format"]
    assert command("train", *flags(**released)) == 0


@pytest.mark.parametrize(("words", "mode"), [([], "greedy"), (["--sample"], "sampled")])
def test_a_score_says_how_it_was_played(capsys, words, mode):
    line = "eval scripted:random --tasks spread:2 --json --episodes 2"
    assert command(*line.split(), *words) == 0
    assert json.loads(capsys.readouterr().out)[0]["mode"] == mode


def test_help_and_mistakes_in_settings_import_no_jax():
    code = f"""
import contextlib, sys
from ma2rl.cli import main
lines = [["--help"], *([name, "--help"] for name in {list(COMMANDS)}), ["train", "--steps", "x"]]
lines += [["train", "--algo", "mappo", "--help"], ["train", "--stepz", "5"]]
for line in lines:
    with contextlib.suppress(SystemExit):
        main(line)
print([name for name in ("jax", "numpy", "scipy", "matplotlib") if name in sys.modules])
"""
    assert python(code).splitlines()[-1] == "[]"


def test_tasks_lists_the_built_in_families(capsys):
    assert command("tasks") == 0
    listing = capsys.readouterr().out
    assert all(f"{family}:" in listing for family in ("spread", "smax", "smac", "smacv2"))


def test_a_flag_may_be_repeated_if_nothing_is_lost():
    assert parse(["check-env", "spread:3", "--seed", "4", "--seed=4"]).seed == "4"


def test_a_small_return_keeps_its_digits(monkeypatch, capsys):
    score = Score("spread:3", 4000, return_mean=-0.0013, return_ci95=0.00002, win_rate=0.9999)
    monkeypatch.setattr(scoring, "score", lambda *_, **__: [score])
    assert command("eval", "scripted:random", "--tasks", "spread:3") == 0
    mean, margin, wins = capsys.readouterr().out.split()[-3:]
    assert (float(mean), float(margin), wins) == (-0.0013, 0.00002, "99.99%")

    with progress_bar() as watcher:
        watcher(
            Update(8, 8, {"steps": 8, "steps_per_second": 1, "train": {"a": vars(score)}}, None)
        )
    assert "return -0.001300  wins 99.99%" in capsys.readouterr().err


def test_a_task_may_be_typed_with_spaces():
    env = make_env(" spread: 4 , sight = .5 ")
    assert (env.size.agents, env.sight) == (4, 0.5)


def test_a_repeated_single_value_overrides_the_first_with_a_warning(capsys):
    words = "eval scripted:random --tasks spread:2 --json --episodes 9 --episodes 2"
    assert command(*words.split()) == 0
    printed = capsys.readouterr()
    assert '"episodes": 2' in printed.out
    assert "--episodes is given twice" in printed.err
