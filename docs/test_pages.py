"""The pages' commands and code, run in order in an empty folder, with budgets cut to seconds.

A block whose first line is `# name.py` or `# name.toml` is that file, or the next part of it.
"""

import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import generate
import numpy as np
import pytest

import ma2rl
from ma2rl import cli
from ma2rl.cli.commands import parse
from ma2rl.signals import generator

ROOT = Path(__file__).parents[1]
PAGES = {
    page.stem: page.read_text(encoding="utf-8")
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
# Their commands take hours, or need StarCraft II. They are only parsed.
NOT_RUN = ("results", "paper", "benchmark", "performance", "starcraft")

BRIEF = {"steps": 128, "envs": 8, "horizon": 8, "minibatches": 1, "epochs": 1, "devices": 1}
BRIEF_FLAGS = {
    "train": [f"--{name}={value}" for name, value in BRIEF.items()] + ["--in-process"],
    "eval": ["--episodes=2", "--in-process"],
    "record": ["--episodes=40"],
}


def blocks(page, *languages):
    found = re.findall(r"^```(\w+)\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL)
    return [(language, text) for language, text in found if language in languages]


def commands(text):
    return [shlex.split(line, comments=True) for line in text.replace("\\\n", "").splitlines()]


def brief_study(text):
    text = re.sub(r"^steps = .*|^algos = .*", "", text, flags=re.MULTILINE)
    text = re.sub(r"^seeds = .*", "eval_count = 1", text, flags=re.MULTILINE)
    return "".join(f"{name} = {value}\n" for name, value in BRIEF.items()) + text


def brief_city():
    """The reader's own scenario."""
    if not find_spec("libsumo"):
        pytest.skip("the sumo extra is not installed")
    path = generator.generate(Path.cwd(), np.random.default_rng(0))
    path.write_text(path.read_text().replace(f'"{generator.SECONDS}"', '"60"'))


def run_command(program, *words):
    if program == "ma2rl":
        flags = BRIEF_FLAGS.get(words[0], ())
        if words[0] == "train" and "sumo:city.sumocfg" in words:  # Each copy needs a process.
            flags = [*flags[:-1], "--envs=2"]
        cli.main([*words, *flags])
    elif program == "python":
        subprocess.run([sys.executable, *words], check=True)
    else:
        assert program in ("pip", "make")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page not in NOT_RUN and blocks(page, "sh", "python")]
)
def test_a_page_runs(page, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    train = ma2rl.train
    monkeypatch.setattr(ma2rl, "train", lambda *tasks, **given: train(*tasks, **given | BRIEF))
    if page == "signals":
        brief_city()
    names = {}
    for language, text in blocks(page, "sh", "python", "toml"):
        if named := re.match(r"# (\w+\.(py|toml))", text):
            with Path(named[1]).open("a", encoding="utf-8") as file:
                file.write(brief_study(text) if language == "toml" else text)
        elif language == "python":
            exec(text, names)
        else:
            for words in commands(text):
                run_command(*words)


@pytest.mark.parametrize("page", [page for page in NOT_RUN if blocks(page, "sh")])
def test_the_commands_that_cannot_run_here_parse(page):
    for _, text in blocks(page, "sh"):
        for program, *words in commands(text):
            if program == "ma2rl":
                parse(words)
            elif program == "python":
                assert (ROOT / words[0]).exists()


def test_each_target_of_make_exists():
    targets = re.findall(r"(?:^|`)make ([a-z-]+)(?![\w-])", "".join(PAGES.values()), re.MULTILINE)
    subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True)
    studies = {target.removeprefix("results-") for target in targets if "results-" in target}
    assert studies <= {path.stem for path in ROOT.glob("studies/*.toml")}


@pytest.mark.parametrize(
    ("page", "example"),
    [("tutorial", "warehouse.py"), ("plug-ins", "plugin/ma2rl_pooled/__init__.py")],
)
def test_a_file_on_a_page_is_the_example_that_it_links_to(page, example):
    content = (ROOT / "examples" / example).read_text(encoding="utf-8")
    parts = [text.partition("\n")[2] for _, text in blocks(page, "python") if text[0] == "#"]
    paragraphs = [each.strip("\n") for part in parts for each in part.split("\n\n")]
    assert paragraphs
    assert [each for each in paragraphs if each not in content] == []


def test_the_generated_pages_are_current():
    for path, content in generate.pages().items():
        assert path.read_text(encoding="utf-8") == content, "Run `make docs`."
