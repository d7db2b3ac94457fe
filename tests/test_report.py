"""`ma2rl report`, on folders of made-up metrics."""

import re
import shutil
from xml.etree import ElementTree

import pytest
from browser import open_page
from helpers import command
from reports import (
    EXPERIMENTS,
    RETURNS,
    contents,
    read_csv,
    read_markdown,
    read_marl_eval,
    read_rows,
    scores,
    text_of,
    training,
    write_metrics,
    write_plan,
    write_run,
    write_study,
)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    out = tmp_path_factory.mktemp("study")
    write_study(out)
    assert command("report", out) == 0
    return out


def test_final_scores_come_with_intervals_over_seeds(study):
    rows = read_rows(study)
    assert "Missing" not in rows
    assert [row[:2] + row[3:] for row in rows["Final scores"]] == [
        ["source", "spread:3", "-20.00 [-21.00, -19.00]", "-30.00 [-31.00, -29.00]"],
        ["scratch", "spread:6", "-95.0 [-96.0, -94.0]", "-105.0 [-106.0, -104.0]"],
        ["tuned", "spread:6 fine-tuned", "-70.0 [-71.0, -69.0]", "-80.0 [-81.0, -79.0]"],
    ]


def test_zero_shot_takes_the_last_evaluation_and_not_the_best(study):
    assert [row[1:] for row in read_rows(study)["Zero-shot"]] == [
        ["ma2rl", "-20.00† [-21.00, -19.00]", "-140.0 [-141.0, -139.0]"],
        ["updet", "-30.00† [-31.00, -29.00]", "-150.0 [-151.0, -149.0]"],
    ]


def test_fine_tuning_is_timed_against_scratch(study):
    # Scratch goes from -200 to -100. Fine-tuning passes -110 halfway to step 500, and scratch
    # passes it 40/55 of the way from there to step 1000.
    assert "The threshold is -110.0," in text_of(read_markdown(study))
    *_, tuned, scratch, speedup = read_rows(study)["Fine-tuning"][0]
    assert (tuned, scratch, speedup) == ("250 (242 to 258)", "864 (855 to 873)", "3.5×")


def test_returns_are_put_on_one_scale_before_pooling(study):
    ours, theirs = read_rows(study)["Overall"][:2]
    # spread:3 spans -51 to -19, and spread:6 spans -201 to -69. Of six scores, four are kept.
    middle = [106 / 132, 107 / 132, 30 / 32, 31 / 32]
    assert ours[1].startswith(f"{sum(middle) / 4:.4f} [")
    assert ours[2:] == ["", "1.00"]
    assert theirs[2:] == ["0.00", ""]


def test_the_csv_has_every_run_and_task(study):
    rows = read_csv(study)
    assert len(rows) == len(RETURNS) * 2 * 3
    for row in rows:
        shift = int(row["seed"]) - 1 - 10 * (row["algo"] == "updet")
        assert float(row["return_mean"]) == RETURNS[row["experiment"], row["task"]][-1] + shift
        assert (row["mode"], row["win_rate"]) == ("greedy", "")


def test_marl_eval_gets_raw_scores_with_roles_apart(study):
    data = read_marl_eval(study)
    assert {name: list(tasks) for name, tasks in data.items()} == {
        "spread": ["3", "6"],
        "spread zero-shot": ["6"],
        "spread fine-tuned": ["6"],
    }
    assert list(data["spread"]["3"]["ma2rl"]["seed_1"].items()) == [
        ("step_1", {"return": [-50]}),
        ("step_2", {"step_count": 500, "return": [-30]}),
        ("step_3", {"step_count": 1000, "return": [-20]}),
        ("absolute_metrics", {"return": [-20]}),
    ]


def test_every_figure_is_saved_as_svg_and_pdf(study):
    figures = [study / image.get("src") for image in read_markdown(study).iter("img")]
    assert len(set(figures)) == 7  # Three experiments, one fine-tuning and three pools.
    for figure in figures:
        assert ElementTree.parse(figure).getroot().tag.endswith("svg")
        assert figure.with_suffix(".pdf").read_bytes().startswith(b"%PDF")


def test_the_page_stands_alone_in_a_browser(study, tmp_path):
    with open_page(shutil.copy(study / "report.html", tmp_path)) as page:
        assert page.evaluate("[...document.images].filter(i => i.naturalWidth).length") == 7
        page.get_by_role("link", name="Zero-shot").click()
        assert page.evaluate("scrollY") > 0
        assert page.locator(":target strong").all_inner_texts() == ["-20.00†", "-140.0"]
        page.set_viewport_size({"width": 380, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_more_episodes_change_no_interval_and_no_figure(tmp_path):
    few, many = tmp_path / "few", tmp_path / "many"
    for out, episodes in ((few, 8), (many, 800)):
        write_study(out, ["scratch"], episodes)
        assert command("report", out) == 0
    assert read_rows(few) == read_rows(many)
    figures = [sorted(contents(out / "report_figures").values()) for out in (few, many)]
    assert figures[0] and figures[0] == figures[1]


def test_a_partial_study_lists_what_is_missing_and_scores_none_of_it(tmp_path, capsys):
    folders = write_study(tmp_path, ["source", "scratch"])
    write_metrics(
        folders["scratch", "ma2rl", 0], [{"steps": 500, "eval": {"spread:6": scores(9999)}}]
    )
    shutil.rmtree(folders["scratch", "updet", 0])
    (folders["scratch", "updet", 1] / "metrics.jsonl").write_text("not JSON\n")
    assert command("report", tmp_path) == 0
    assert "9 of 12" in capsys.readouterr().err

    rows = read_rows(tmp_path)
    assert rows["Missing"] == [
        ["scratch", "ma2rl", "0", "at 500 of 1,000 steps"],
        ["scratch", "updet", "0", "not started"],
        ["scratch", "updet", "1", "its metrics.jsonl is damaged"],
    ]
    assert rows["Final scores"][1][3:] == [
        "-94.5 [-95.0, -94.0] 2 of 3 seeds",
        "-104.0 1 of 3 seeds",
    ]
    # All have finished only seed 2 of spread:6, so spread:3 is pooled alone.
    assert rows["Overall"][0][1].startswith(f"{31 / 32:.4f} [")
    unscored = [row["status"] for row in read_csv(tmp_path) if not row["return_mean"]]
    assert unscored == ["unfinished", "not started", "damaged"]
    assert list(read_marl_eval(tmp_path)["spread (2)"]["6"]["ma2rl"]) == ["seed_2"]


def test_a_study_that_has_not_started_is_all_missing(tmp_path):
    write_plan(tmp_path, EXPERIMENTS)
    assert command("report", tmp_path) == 0
    assert [row[2:] for row in read_rows(tmp_path)["Missing"]] == [["0, 1, 2", "not started"]] * 6


def test_a_run_without_evaluations_reports_its_last_training_episodes(tmp_path):
    # The last of 25 windows holds three updates. In one of them no episode ended.
    lines = [training(steps, -100) for steps in range(1, 73)]
    write_run(tmp_path, [*lines, training(73, -10, 3), training(74, -50, 1), training(75, None, 0)])
    assert command("report", tmp_path) == 0
    assert read_rows(tmp_path)["Final scores"][0][2:] == ["sampled return", "-20.00"]
    assert read_csv(tmp_path)[0]["mode"] == "sampled"


def test_a_run_too_short_to_end_an_episode_says_so(tmp_path):
    write_run(tmp_path, [training(32, None, 0)])
    assert command("report", tmp_path) == 0
    assert read_rows(tmp_path)["Missing"][0][3] == "no episode of spread:3 ended"


def test_seed_folders_are_one_experiment(tmp_path, capsys):
    for seed, mean in enumerate([0, 1, 2, 3, 100]):
        write_run(
            tmp_path / f"seed-{seed}", [training(10 + seed, -5), training(50, mean)], seed=seed
        )
    assert command("report", tmp_path) == 0
    assert read_rows(tmp_path)["Final scores"][0][3].startswith("2.000 [")

    for values, cause in (({"seed": 4}, "both have seed 4"), ({"seed": 5, "clip": 0.7}, "clip")):
        write_run(tmp_path / "seed-5", [training(50, 0)], **values)
        assert command("report", tmp_path) == 2
        assert cause in capsys.readouterr().err


def test_a_task_that_is_silent_until_its_first_win_has_a_win_rate(tmp_path):
    write_run(tmp_path, [training(10, -1), training(20, 1, wins=0.5), training(30, 1, wins=0.25)])
    assert command("report", tmp_path) == 0
    run = read_marl_eval(tmp_path)["spread sampled"]["3"]["ma2rl"]["seed_0"]
    assert [step["win_rate"] for step in run.values()] == [[0], [0], [0.5], [0.25], [0.25]]


def test_marl_eval_gets_curves_of_one_length_under_distinct_names(tmp_path):
    short = EXPERIMENTS["scratch"]
    experiments = {"short": short, "long": short | {"tasks": ["spread:6", "spread:4"]}}
    for run in write_plan(tmp_path, experiments, algos=["ma2rl"], seeds=[0]):
        marks = range(0, 1001, 100 if run.experiment == "short" else 50)
        lines = [{"steps": steps, "eval": {"spread:6": scores(steps)}} for steps in marks]
        write_metrics(tmp_path / run.folder, lines)
    assert command("report", tmp_path) == 0
    tasks = read_marl_eval(tmp_path)["spread"]
    assert tasks["6 (short)"] == tasks["6 (long)"]
    *steps, _ = tasks["6 (long)"]["ma2rl"]["seed_0"].values()
    assert [step["step_count"] for step in steps[1:]] == list(range(100, 1001, 100))


@pytest.fixture
def tuned_run(tmp_path):
    task = "smax:3m,sight=0.6"
    lines = [
        {"steps": steps, "eval": {task: scores(mean, wins=wins)}}
        for steps, mean, wins in ((0, -8, 0.5), (100, 2, 1.0))
    ]
    write_run(tmp_path, lines, tasks=[task], eval_tasks=[task], init_from="runs/elsewhere")
    return tmp_path


@pytest.mark.parametrize(
    ("flags", "row"),
    [
        ((), ["50.0%", "100.0%"]),
        (("--threshold", "smax:3m,sight=0.6=80%", "0.1"), ["50.0%", "100.0%", "60"]),
        (("--metric", "return", "--threshold", "-7"), ["-8.000", "2.000", "10"]),
        (("--metric", "return", "--threshold", "3"), ["-8.000", "2.000", "not reached"]),
    ],
)
def test_the_user_chooses_the_metric_and_the_threshold(tuned_run, flags, row):
    assert command("report", tuned_run, *flags) == 0
    assert read_rows(tuned_run)["Fine-tuning"] == [["ma2rl", *row]]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["high"], "not 'high'"),
        (["nan"], "not 'nan'"),
        (["80"], "from 0 to 1"),
        (["0.5", "0.6"], "twice"),
        (["smax:3m,sight=0.5=0.8"], "Did you mean 'smax:3m,sight=0.6'"),
    ],
)
def test_a_bad_threshold_is_refused_before_anything_is_written(tuned_run, words, cause, capsys):
    before = contents(tuned_run)
    assert command("report", tuned_run, "--threshold", *words) == 2
    assert cause in capsys.readouterr().err
    assert contents(tuned_run) == before


def test_a_folder_with_nothing_to_report_is_refused(tmp_path, capsys):
    def refusal(folder):
        before = contents(tmp_path)
        assert command("report", folder) == 2
        assert contents(tmp_path) == before
        return capsys.readouterr().err

    assert "holds no runs" in refusal(tmp_path)
    assert "is not a folder" in refusal(tmp_path / "absent")
    write_run(tmp_path, [{"steps": 5, "train": "?"}])
    assert "metrics.jsonl is damaged" in refusal(tmp_path)
    assert "is not a folder" in refusal(tmp_path / "config.toml")


def test_names_stay_text(tmp_path):
    name = '=1+1 ../../up <img src=x onerror="alert(1)"> *a* _b_ [c](d) | `e` &amp; \\ 雪'
    task = r"-envs/<b>$\nonsense{$.py:make"
    out = tmp_path / "a" / "<i>study"
    out.parent.mkdir()
    experiments = {name: {"tasks": [task], "eval_tasks": [task]}}
    (run,) = write_plan(out, experiments, algos=["ma2rl"], seeds=[0])
    write_metrics(out / run.folder, [{"steps": 1000, "eval": {task: scores(-1)}}])
    assert command("report", out) == 0

    assert all(path.is_relative_to(out) for path in contents(tmp_path))
    assert read_rows(out)["Final scores"][0][:2] == [name, task]
    assert not re.search(r"(?<!\\)\$", (out / "report.md").read_text(encoding="utf-8"))
    (row,) = read_csv(out)
    assert (row["experiment"], row["task"], row["return_mean"]) == (f"'{name}", f"'{task}", "-1.0")
    (figure,) = (out / "report_figures").glob("*.svg")
    assert task in text_of(ElementTree.parse(figure).getroot())
    with open_page(out / "report.html") as page:
        assert page.title() == page.inner_text("h1") == out.name
        assert page.locator("#final-scores tbody th").all_inner_texts()[:2] == [name, task]
        assert name in page.locator("img").get_attribute("alt")
