"""Lists of values to try, includes, and the plan that a study's folder keeps."""

import json
from pathlib import Path

import pytest

from ma2rl.core.errors import InputError
from ma2rl.study.expansion import read_study
from ma2rl.study.pending import find_pending
from ma2rl.study.plan import PLAN_FILE, plan_as_json, read_plan


def experiment(name, text=""):
    tasks = "" if "tasks" in text else 'tasks = ["spread:2"]'
    return f'[[experiment]]\nname = "{name}"\n{tasks}\n{text}\n'


@pytest.fixture
def read(tmp_path):
    """Reads a study. `others` are further files, with `__` in a name for a slash."""

    def read(text, **others):
        for name, content in {"study": text, **others}.items():
            path = tmp_path / f"{name.replace('__', '/')}.toml"
            path.parent.mkdir(exist_ok=True)
            path.write_text(content)
        return read_study(tmp_path / "study.toml")

    return read


def column(runs, *keys):
    return [tuple(run.settings.values()[key] for key in keys) for run in runs]


def sources_of(tuned, runs):
    return [next(each for each in runs if each.folder == run.source_folder) for run in tuned]


def test_every_combination_of_lists_is_a_run_with_its_own_folder(read):
    runs = read("seed = [0, 1]\nclip = [0.1, 0.3]\n" + experiment("a", "beliefs = [true, false]"))
    assert column(runs, "clip", "beliefs", "seed") == [
        (clip, beliefs, seed) for clip in (0.1, 0.3) for beliefs in (True, False) for seed in (0, 1)
    ]
    assert runs[-1].folder == Path("ma2rl/a/beliefs=false/clip=0.3/seed-1")
    assert runs[-1].name == "a (clip=0.3, beliefs=false)"


def test_a_value_keeps_its_folder_when_lists_grow_or_are_written_another_way(read):
    (run,) = read(experiment("a", 'learning_rate = [1e-3]\nsteps = ["1M"]'))
    assert run in read(experiment("a", "steps = [5, 1_000_000]\nlearning-rate = [0.5, 0.001]"))


def test_an_experiments_value_beats_the_studys_list(read):
    runs = read("clip = [0.1, 0.3]\n" + experiment("a", "clip = 0.5"))
    assert [(run.folder, run.settings.own["clip"]) for run in runs] == [
        (Path("ma2rl/a/seed-0"), 0.5)
    ]


def test_tasks_vary_as_a_list_of_lists(read):
    runs = read(experiment("a", 'tasks = [["spread:2"], ["spread:3", "spread:4"]]'))
    assert column(runs, "tasks") == [(("spread:2",),), (("spread:3", "spread:4"),)]


def test_a_fine_tune_keeps_its_sources_architecture_and_the_lists_that_they_share(read):
    top = "clip = [0.1, 0.3]\nhidden = [1, 2, 3]\n"
    runs = read(top + experiment("a", "hidden = [8, 16]") + experiment("b", 'init_from = "a"'))
    expected = [(clip, hidden) for clip in (0.1, 0.3) for hidden in (8, 16)]
    assert column(runs[4:], "clip", "hidden") == expected
    assert sources_of(runs[4:], runs) == runs[:4]


def test_a_fine_tune_tries_its_own_list_on_every_variant_of_its_source(read):
    runs = read(
        experiment("a", "clip = [0.1, 0.3]")
        + experiment("b", 'init_from = "a"\nclip = [0.5, 0.7]')
        + experiment("c", 'init_from = "b"')
    )
    tuned, again = runs[2:6], runs[6:]
    assert column(tuned, "clip") == [(0.5,), (0.7,)] * 2
    assert column(sources_of(tuned, runs), "clip") == [(0.1,), (0.1,), (0.3,), (0.3,)]
    assert sources_of(again, runs) == tuned
    assert again[-1].name == "c (a.clip=0.3, b.clip=0.7)"


def test_sources_can_be_tried_against_a_start_from_scratch(read):
    runs = read(experiment("c", 'init_from = ["", "a", "b"]') + experiment("a") + experiment("b"))
    assert [run.source_folder for run in runs[:3]] == [None, runs[3].folder, runs[4].folder]
    assert len({run.folder for run in runs}) == 5


def test_every_variant_is_checked_before_a_sweep_starts(read, tmp_path):
    runs = read("algo = 'mappo'\n" + experiment("a", 'tasks = [["spread:2"], ["spred:2"]]'))
    with pytest.raises(InputError, match=r"tasks=spred:2.*Did you mean 'spread'"):
        find_pending(runs, tmp_path / "out", check_memory=False)


def test_a_file_beats_what_it_includes_and_a_later_include_beats_an_earlier(read):
    runs = read(
        'include = ["parts/first.toml", "second.toml"]\nepochs = 7\nseed = 3\n'
        + experiment("a")
        + experiment("b", 'include = "own.toml"\ngamma = 0.25'),
        parts__first='include = "base.toml"\nclip = 0.1\nepochs = 1\nseeds = [0, 1]',
        parts__base="gamma = 0.5\nclip = 0.9",
        second="clip = 0.3",
        own="epochs = 9\ngamma = 0.75",
    )
    assert column(runs, "gamma", "clip", "epochs", "seed") == [(0.5, 0.3, 7, 3), (0.25, 0.3, 9, 3)]


def test_included_studies_bring_their_experiments_and_keep_their_settings_apart(read):
    runs = read(
        'include = ["one.toml", "two.toml", "long.toml"]\nseed = 4\n'
        + experiment("c", 'init_from = "a"'),
        one="epochs = 1\nsteps = 5\n" + experiment("a"),
        two="clip = 0.7\n" + experiment("b"),
        long="steps = 99",
    )
    assert column(runs, "epochs", "clip", "steps", "seed") == [
        (1, 0.2, 99, 4),
        (3, 0.7, 99, 4),
        (1, 0.7, 99, 4),
    ]
    assert runs[2].source_folder == runs[0].folder


@pytest.mark.parametrize(
    ("top", "other", "cause"),
    [
        ("clip = []", "", "clip is an empty list"),
        ("clip = [0.1, 1e-1]", "", "same entry twice"),
        ("clip = [0.1, 7]", "", "clip must be from"),
        ("clip = [[0.1]]", "", "clip must be a number"),
        ("chunk = [8, 7]", "", r"\(chunk=7\).*multiple of chunk"),
        ('eval_tasks = ["spread:2", ["spread:3"]]', "", "to try each"),
        ("seed = 1\nseeds = [2]", "", "seed or seeds, not both"),
        ("\n".join(f"{key} = {list(range(1, 999))}" for key in ("width", "hidden")), "", "10,000"),
        ('include = "absent.toml"', "", r"no file .*absent\.toml"),
        ('include = "."', "", "no file"),
        ("include = 3", "", "include names a file"),
        ('includes = "other.toml"', "", "Did you mean 'include'"),
        ('include = "study.toml"', "", "cycle"),
        ('include = "other.toml"', 'include = "./study.toml"', r"cycle.*other\.toml → .*study"),
        ('include = "other.toml"', "clp = 0.1", r"other\.toml: Unknown key 'clp'"),
        ('include = "other.toml"', "clip = ", r"other\.toml is not valid TOML"),
        ('include = "other.toml"', experiment("A"), "Two experiments"),
        (experiment("b", 'include = "other.toml"'), experiment("c"), "only settings"),
    ],
    ids=lambda text: text[:24],
)
def test_a_mistake_is_named(read, top, other, cause):
    with pytest.raises(InputError, match=cause):
        read(f"{top}\n{experiment('a')}", other=other)


def test_a_plan_keeps_variants(read, tmp_path):
    runs = read(experiment("a", "clip = [0.1, 0.3]") + experiment("b", 'init_from = "a"'))
    (tmp_path / PLAN_FILE).write_text(plan_as_json(runs))
    assert read_plan(tmp_path) == runs


def test_a_plan_of_the_first_format_names_the_same_folders(tmp_path):
    entry = {"experiment": "b", "settings": {"tasks": ["spread:2"], "seed": 3}, "init_from": "a"}
    (tmp_path / PLAN_FILE).write_text(json.dumps({"format": 1, "runs": [entry]}))
    (run,) = read_plan(tmp_path)
    assert (run.folder, run.source_folder) == (Path("ma2rl/b/seed-3"), Path("ma2rl/a/seed-3"))

    for plan, cause in (
        ({"format": 4, "runs": [entry]}, "Upgrade"),
        ({"format": 2, "runs": []}, "lists no run"),
        ({"format": 2, "runs": [entry | {"variant": 1}]}, "is not the plan"),
    ):
        (tmp_path / PLAN_FILE).write_text(json.dumps(plan))
        with pytest.raises(InputError, match=cause):
            read_plan(tmp_path)
