"""Replays of a crowd, in which no agent's table holds the whole world."""

import jax
import numpy as np
import pytest
from browser import open_page
from scipy.spatial.distance import cdist

from ma2rl.backend.keys import as_key
from ma2rl.envs import make_env
from ma2rl.play.base import episode_keys
from ma2rl.replay.gif import render_gif
from ma2rl.replay.page import render_page
from ma2rl.replay.recording import record

pytestmark = pytest.mark.long
TASK = "spread:300,density=6,time_limit=3"


@pytest.fixture(scope="module", params=["pretrained:spread-3", "scripted:greedy"])
def crowd(request):
    return record(request.param, TASK, seed=0, agent=200)


def test_the_surroundings_are_the_whole_world(crowd):
    state = make_env(TASK).reset(jax.random.split(as_key(episode_keys(0, 1)[0]))[1])
    gaps = cdist(np.vstack([state.positions, state.landmarks]), crowd.surroundings[0][:, :2])
    assert max(gaps.min(0).max(), gaps.min(1).max()) < 2e-3 * crowd.span
    assert render_gif(crowd).startswith(b"GIF")


def test_the_page_draws_a_few_elements_and_offers_the_nearest_agents(crowd, tmp_path):
    (tmp_path / "crowd.html").write_bytes(render_page(crowd))
    nearest = np.argsort(cdist(crowd.places[0, [200], 0], crowd.places[0, :, 0])[0])[:24]
    with open_page(tmp_path / "crowd.html") as page:
        offered = list(map(int, page.locator("#agents button").all_text_contents()))
        assert offered == sorted(nearest)
        assert page.locator("#world .entity").count() == 32
        shapes = page.eval_on_selector_all("#world .surroundings", "x => x.map(e => e.outerHTML)")
        assert 590 <= "".join(shapes).count("Z") <= 620
        page.keyboard.press("ArrowDown")
        following = offered[(offered.index(200) + 1) % 24]
        assert page.locator("#world .chosen text").text_content() == str(following)
