"""What a replay makes of a user's task, on a fight whose story is known."""

import functools
import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import toys
from browser import open_page
from helpers import command
from replays import arrows, go_to

from ma2rl.core.settings import RunSettings
from ma2rl.core.task_names import without_folders
from ma2rl.core.types import Geometry, Layout, Observation, Size
from ma2rl.envs.base import own_row_first
from ma2rl.play.trace import Trace
from ma2rl.replay.deaths import target_deaths
from ma2rl.replay.identities import find_agents
from ma2rl.replay.page import render_page
from ma2rl.replay.recording import record

pytestmark = pytest.mark.long

FOLDER = Path(__file__).resolve().parent
AMBUSH = f"{FOLDER / 'ambush.py'}:Ambush"


@functools.cache
def ambush(options):
    return record(
        "scripted:random", f"{AMBUSH},{options}", seed=0, run=RunSettings(in_process=True)
    )


@pytest.mark.parametrize(
    ("options", "ending", "deaths"),
    [
        ("ending=lost", "lost", {("foe", 1, 2), ("agent", 0, 3), ("agent", 1, 4), ("agent", 2, 4)}),
        # Agents that are dismissed at a win have not died.
        ("ending=won", "won", {("foe", 1, 2), ("agent", 0, 3)}),
        ("ending=cut,corpses=true", "out of time", {("foe", 1, 2), ("agent", 0, 3)}),
        # Foe 1 may only have gone out of sight.
        ("ending=won,blind=true", "won", {("agent", 0, 3)}),
    ],
)
def test_the_ending_and_who_died_when(options, ending, deaths):
    recording = ambush(options)
    assert recording.ending == ending
    names = {None: "agent"} | dict(enumerate(kind.name for kind in recording.kinds))
    assert {(names[each.kind], each.number, each.frame) for each in recording.deaths} == deaths


def test_a_healer_and_its_spare_actions_neither_hide_nor_invent_a_death():
    # Rows: itself, its teammate, a foe. Agent 0 heals. The foe dies first, and then agent 1.
    entities = np.ones((3, 2, 3, 1))
    entities[1:, :, 2] = entities[2, 0, 1] = 0
    alive, every = np.array([[1, 1], [1, 1], [1, 0]], bool), np.ones((3, 2, 3), bool)
    target_rows = np.broadcast_to([[0, 1], [2, 0]], (3, 2, 2))
    seen = Observation(entities, entities.any(-1), every, target_rows, every, alive)
    trace = Trace(None, seen, None, None, None)
    agent_in_row = np.where(trace.exists, [[0, 1, -1], [1, 0, -1]], -1)
    (death,) = target_deaths(trace, np.zeros(every.shape, int), agent_in_row, None)
    assert (death.frame, death.number) == (1, 0)


def test_the_command_says_lost_and_keeps_a_small_return(tmp_path, capsys):
    words = ("--task", AMBUSH, "--out", tmp_path / "a.gif", "--in-process")
    assert command("replay", "scripted:random", *words) == 0
    assert capsys.readouterr().out.endswith("4 steps, return -0.001300, lost\n")


@pytest.mark.parametrize(
    ("options", "mates"),
    [
        ("ending=lost", [[2, 1], [2, 0], [1, 0]]),
        ("position=false", [[2, 1], [2, 0], [1, 0]]),
        ("position=false,blind=true", [[-1, 1], [2, 0], [1, -1]]),
    ],
)
def test_teammates_are_known_with_or_without_positions(options, mates):
    expected = [[agent, *others, -1, -1] for agent, others in enumerate(mates)]
    assert ambush(options).agent_in_row[0].tolist() == expected


def test_entities_on_one_spot_are_not_taken_for_one_agent():
    places, exists = np.ones((3, 4, 2)), np.ones((3, 4), bool)
    found = find_agents(
        places, exists, np.full((3, 1), 3), span=1, egocentric=False, viewers=range(3)
    )
    assert found.tolist() == [[0, 1, 2, -1], [1, 0, 2, -1], [2, 0, 1, -1]]


def test_a_page_of_offsets_alone_tells_the_story_and_no_folder(tmp_path):
    recording = ambush(f"position=false,notes={FOLDER / 'notes.txt'}")
    (out := tmp_path / "a.html").write_bytes(render_page(recording))
    with open_page(out) as page:
        go_to(page, 1, 2)
        assert arrows(page, ".own") == {("agent 2", "target 0")}
        assert arrows(page, ".team") == {("agent 0", "target 0"), ("agent 1", "target 1")}
        assert "enemy" not in page.text_content("#legend")

        assert page.text_content("#summary").endswith("return -0.001300 · lost")
        page.locator("#deaths button").first.click()
        assert page.text_content("#clock").startswith("step 2 of 4")
        assert page.text_content("#just-died") == "Died: foe 1"

        title = "ambush.py:Ambush,position=false,notes=notes.txt"
        assert (page.text_content("h1"), page.title()) == (title, f"{title} · ma2rl replay")
    assert str(FOLDER) not in repr(recording)


class Scattered(toys.Wage):
    """Agent 2 runs far away from the others, and nobody has a position."""

    layout = Layout("apart", ("dx", "dy"), ("wait",), geometry=Geometry(("dx", "dy")))

    def __init__(self):
        self.size = Size(agents=3, rows=3)

    def observe(self, key, state):
        stands = jnp.array([[0, 0], [1, 0], [0, 1]]).at[2, 1].multiply(1 + 7 * (state.time == 2))
        return Observation.of_team(stands[own_row_first(3, 3)] - stands[:, None], True)


def test_without_positions_the_furthest_teammate_is_in_the_picture_and_can_be_chosen(tmp_path):
    here = RunSettings(in_process=True)
    recording = record("scripted:random", "test_replay_story:Scattered", seed=0, run=here)
    (out := tmp_path / "a.html").write_bytes(render_page(recording))
    with open_page(out) as page:
        go_to(page, 2, 0)
        assert page.locator("#world .beyond").count() == 0
        page.click("#world [data-agent='2'] polygon")
        assert page.text_content("[aria-pressed=true]") == "2"


def test_a_guess_has_its_doubt_and_the_panels_row_names_in_the_picture(tmp_path):
    recording = record("pretrained:spread-3", "spread:4,sight=0.7", seed=0)
    (out := tmp_path / "a.html").write_bytes(render_page(recording))
    with open_page(out) as page:
        go_to(page, 5, 1)
        labels = dict(
            x.partition(" ±")[::2] for x in page.locator("#world .label").all_text_contents()
        )
        hidden = np.flatnonzero(recording.unseen[5, 1])
        doubts = [float(labels[f"row {row}"]) for row in hidden]
        assert len(doubts) and doubts == pytest.approx(recording.doubts[5, 1, hidden], 0.06, 1e-3)
        assert set(re.findall(r"row \d+", page.text_content("#attention"))) <= labels.keys()


@pytest.mark.parametrize(
    ("task", "title"),
    [
        ("spread:3,sight=0.8", "spread:3,sight=0.8"),
        ("envs/maze.py:make,ratio=1/2", "envs/maze.py:make,ratio=1/2"),
        (" /home/ann lee/maze.py:make, map = ~ann/maps/big/", "maze.py:make,map=big"),
        (r"C:\Users\ann\maze.py:make,map=\\server\ann\a.txt", "maze.py:make,map=a.txt"),
    ],
)
def test_absolute_paths_are_cut_to_their_last_name(task, title):
    assert without_folders(task) == title


class Besieged(toys.Wage):
    """A user's JAX task, whose one enemy attacks agent 0, then agent 1, then nobody."""

    layout = Layout("siege", ("dx", "dy"), ("wait",), True, geometry=Geometry(("dx", "dy")))

    def __init__(self):
        self.size = Size(agents=2, rows=3, targets=1)

    def observe(self, key, state):
        tables = [[[0, 0], [1, 0], [0, 2]], [[0, 0], [-1, 0], [-1, 2]]]
        return Observation.of_team(tables, True, target_rows=[2])

    def enemy_targets(self, state):
        return [state.time % 3 - 1]


def test_a_users_jax_task_can_tell_whom_its_enemies_attack():
    here = RunSettings(in_process=True)
    episode = record("scripted:random", "test_replay_story:Besieged", seed=0, run=here)
    assert episode.enemy_targets.tolist() == [[0], [1], [-1]]
