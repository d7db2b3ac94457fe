"""Replays through a task's own `render()`."""

import io
from dataclasses import replace

import jax.numpy as jnp
import lamps
import numpy as np
import pytest
from browser import open_page
from helpers import command
from PIL import Image, ImageSequence
from test_interfaces import HERE
from test_staggering import LENGTH, Clock

import ma2rl
from ma2rl.replay import film
from ma2rl.replay.film_files import film_as_page
from ma2rl.replay.recording import record


def pictures(shown):
    return [np.asarray(Image.open(io.BytesIO(each))) for each in shown.frames.values()]


def without_options():
    return lamps.Parallel()


@pytest.mark.parametrize("task", ["lamps:Parallel", "test_film:without_options"])
def test_the_frames_are_those_of_the_episode_that_is_scored(task):
    shown = record("scripted:random", task, seed=4, run=HERE)
    (score,) = ma2rl.evaluate("scripted:random", task, 1, seed=4, in_process=True)
    assert shown.returns[-1] == score.return_mean

    seen = []
    ma2rl.evaluate(lambda _, x: seen.append(x.argmax()) or 0, task, 1, seed=4, in_process=True)
    drawn = [picture[0, [0, -1]].argmax(-1).tolist() for picture in pictures(shown)]
    assert len(drawn) == lamps.STEPS + 1
    assert drawn[:-1] == np.reshape(seen, (-1, 2)).tolist()


class Drawn(Clock):
    def render(self, state):
        return jnp.full((4, 4, 3), state / LENGTH)


def test_a_long_episode_is_thinned_and_keeps_its_ends(monkeypatch):
    monkeypatch.setattr(film, "MAX_FRAMES", 30)
    shown = record("scripted:random", "test_film:Drawn", seed=0)
    assert list(shown.frames) == list(range(0, LENGTH + 1, 16))
    assert [each.max() for each in pictures(shown)][::25] == [0, 255]


class Printed(lamps.Parallel):
    def render(self):
        print("\x1b[31m" + "#" * self.game.time + "|")


def test_printed_text_becomes_a_gif(tmp_path, capsys):
    words = "--task", "test_film:Printed", "--out", tmp_path / "x.gif", "--in-process"
    assert command("replay", "lamps:name_it", *words) == 0
    assert capsys.readouterr().out.endswith("x.gif: 5 steps, return 5.000\n")
    with Image.open(tmp_path / "x.gif") as gif:
        ink = [(np.asarray(each.convert("L")) < 128).sum() for each in ImageSequence.Iterator(gif)]
    assert len(ink) == lamps.STEPS + 1
    assert (np.diff(ink) > 0).all()


@pytest.mark.parametrize("task", ["lamps:Team", "test_staggering:Clock"])
def test_a_task_that_cannot_draw_is_refused(task, tmp_path, capsys):
    words = "--task", task, "--out", tmp_path / "x.gif", "--in-process"
    assert command("replay", "scripted:random", *words) == 2
    assert "has no geometry, and its render() shows nothing" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.long
@pytest.mark.parametrize(
    "task", ["pettingzoo:mpe/simple_spread,max_cycles=4", "jumanji:make,id=Snake-v1,time_limit=4"]
)
def test_real_libraries_draw_themselves(task):
    shown = record("scripted:random", task, seed=0)
    assert len(shown.frames) == 5
    assert len({each.tobytes() for each in pictures(shown)}) > 2


@pytest.mark.long
def test_the_page_plays_to_its_end_and_shows_a_name_as_text(tmp_path):
    name = "lamps:Parallel,render_mode='</script><img src=x onerror=alert(1)>'"
    shown = replace(record("scripted:random", "lamps:Parallel", seed=4, run=HERE), task=name)
    (path := tmp_path / "x.html").write_bytes(film_as_page(shown))
    with open_page(path) as page:
        assert name in page.inner_text("h1")
        first = page.get_attribute("#picture", "src")
        page.click("#play")
        page.get_by_text(f"Step {lamps.STEPS} of").wait_for()
        assert page.inner_text("#play") == "Play"
        assert page.get_attribute("#picture", "src") != first
        assert page.evaluate("document.getElementById('picture').naturalWidth") > 300
