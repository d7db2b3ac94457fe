"""The report's page on a desktop, on a phone and on paper."""

import base64
import re

import pytest
from browser import open_page
from helpers import command
from reports import write_sweep

pytestmark = pytest.mark.long

STUDY = f"""
seeds = [0, 1, 2]
[[experiment]]
name = "four-algorithms"
algos = ["ma2rl", "dt2gs", "updet", "asn"]
tasks = ["spread:3"]
eval_tasks = ["spread:6"]

[[experiment]]
name = "{"W" * 30}{"_long" * 20}"
algos = ["ma2rl-no-de", "ma2rl-no-re", "ma2rl-no-mae", "mappo"]
tasks = ["spread:4"]
"""
A4_PIXELS = 703  # 210 mm, less the page's margins.
# The cells that reach past the page, or whose text reaches past them.
CUT_CELLS = """[...document.querySelectorAll("th, td")]
  .filter((cell) => cell.getBoundingClientRect().right > document.body.clientWidth
    || cell.scrollWidth > cell.clientWidth + 1)
  .map((cell) => cell.textContent)"""


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    out = tmp_path_factory.mktemp("study")
    write_sweep(out, STUDY, lambda run, task, steps: steps / 7 - 900 * len(run.algo) + run.seed)
    assert command("report", out) == 0
    with open_page(out / "report.html") as page:
        yield page


def show(page, media, width):
    page.emulate_media(media=media)
    page.set_viewport_size({"width": width, "height": 700})


@pytest.mark.parametrize(
    ("media", "width"),
    [("print", A4_PIXELS), ("screen", 320), ("screen", 390), ("screen", 800), ("screen", 1280)],
)
def test_every_score_shows_within_the_page(page, media, width):
    show(page, media, width)
    assert page.locator("#final-scores td:visible", has_text="[").count() == 8
    assert page.evaluate(CUT_CELLS) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_table_keeps_its_columns_where_they_fit_and_names_each_score_where_not(page):
    heading = page.locator("#overall thead").first
    show(page, "print", A4_PIXELS)
    assert heading.is_visible()
    show(page, "screen", 390)
    assert not heading.is_visible()
    score = page.locator("#final-scores td").first
    assert score.evaluate("(cell) => getComputedStyle(cell, '::before').content") == '"ma2rl"'


def test_figures_can_be_read_on_a_phone(page):
    show(page, "screen", 360)
    page.wait_for_function("() => [...document.images].every((image) => image.naturalWidth < 400)")
    images = page.evaluate(
        "[...document.images].map((each) => [each.currentSrc, each.getBoundingClientRect().width])"
    )
    assert images
    for address, pixels in images:
        svg = base64.b64decode(address.partition(",")[2]).decode()
        units = float(re.search(r'viewBox="0 0 ([\d.]+)', svg)[1])
        smallest = min(map(float, re.findall(r"font(?:-size)?: ([\d.]+)px", svg)))
        assert smallest * pixels / units >= 10


def test_shading_has_a_legend(page):
    assert re.search(r"lowest in its column\s+highest", page.inner_text("#zero-shot .legend"))
