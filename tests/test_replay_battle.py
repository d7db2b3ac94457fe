"""One large SMAX battle in one browser: what it shows, and how it is used on any screen."""

import dataclasses
import io
import re

import numpy as np
import pytest
from browser import open_page
from numpy.testing import assert_allclose
from PIL import Image
from replays import arrows, go_to, marks

from ma2rl.replay import gif
from ma2rl.replay.page import render_page
from ma2rl.replay.recording import record

pytestmark = pytest.mark.long

ALLIES, ENEMIES, MOVES = 27, 30, 5
MARINE_RANGE, MARINE_DAMAGE = 5, 9 / 45
DESKTOP = {"width": 1366, "height": 768}


@pytest.fixture(scope="module")
def battle():
    return record("scripted:random", "smax:27m_vs_30m", seed=5)


@pytest.fixture(scope="module")
def melee(battle):
    """The step with the most attacks, and an agent that makes one."""
    attacks = (battle.actions >= MOVES) & battle.alive[:-1]
    frame = int(attacks.sum(1).argmax())
    return frame, int(attacks[frame].argmax())


@pytest.fixture(scope="module")
def file(battle, melee, tmp_path_factory):
    """With noise in the place of a network's workings, since nothing takes more room."""
    rng, tables = np.random.default_rng(0), (*battle.actions.shape, ALLIES + ENEMIES)
    noise = {
        "probabilities": rng.dirichlet(np.ones(MOVES + ENEMIES), tables[:2]),
        "attention": rng.dirichlet(np.ones(tables[2]), tables[:2]),
        "guesses": rng.uniform(-16, 16, (*tables, 2)),
        "partners": rng.integers(tables[2], size=tables),
    }
    # In the melee, guesses lie right on the living agents.
    stands = battle.places[melee[0], battle.alive[melee[0]], 0]
    noise["guesses"][melee] = np.resize(stands, (tables[2], 2))
    out = tmp_path_factory.mktemp("battle") / "a.html"
    out.write_bytes(render_page(dataclasses.replace(battle, **noise)))
    return out


@pytest.fixture(scope="module")
def tab(file):
    with open_page(file, has_touch=True) as page:
        page.wait_for_selector("#world .entity")
        yield page


@pytest.fixture
def page(tab, melee):
    tab.set_viewport_size(DESKTOP)
    tab.emulate_media(media="screen", color_scheme="light")
    tab.keyboard.press("0")
    go_to(tab, *melee)
    return tab


def place(page):
    """The step and the agent that the page shows."""
    step = page.text_content("#clock").split()[1]
    return int(step), int(page.text_content("[aria-pressed=true]"))


def middle(page, selector):
    box = page.locator(selector).bounding_box()
    return np.array([box["x"] + box["width"] / 2, box["y"] + box["height"] / 2])


def test_a_large_battle_is_a_small_page(battle, file):
    assert file.stat().st_size * 100 / len(battle.actions) < 5_000_000  # SMAX stops at 100 steps.


def test_the_circle_of_sight_holds_what_is_seen(battle):
    distances = np.linalg.norm(battle.places - battle.places[:, :, :1], axis=-1)
    in_sight = battle.exists & (distances < battle.sight[..., None])
    assert (in_sight == battle.visible).mean() > 0.9999


def test_the_enemys_attacks_account_for_every_wound(battle):
    step, enemy = np.nonzero(battle.enemy_targets >= 0)
    agent = battle.enemy_targets[step, enemy]
    real = battle.exists[step, agent, ALLIES + enemy]
    step, enemy, agent = step[real], enemy[real], agent[real]
    gaps = battle.places[step, agent, ALLIES + enemy] - battle.places[step, agent, 0]
    assert np.linalg.norm(gaps, axis=-1).max() < MARINE_RANGE + 1e-3

    attackers = np.zeros(battle.actions.shape)
    np.add.at(attackers, (step, agent), 1)
    # Walls kill too, so only the wounds of survivors count. A marine fires at most once a step.
    shots = -np.diff(battle.health[..., 0], axis=0) * battle.alive[1:] / MARINE_DAMAGE
    assert shots.sum() > 20
    assert (shots <= attackers + 1e-3).all()


def test_every_attack_of_both_sides_joins_two_numbered_marks(page, battle, melee):
    frame, chosen = melee
    team = {
        (f"agent {agent}", f"target {action - MOVES}")
        for agent, action in enumerate(battle.actions[frame])
        if action >= MOVES
    }
    enemy = {
        (f"target {target}", f"agent {agent}")
        for target, agent in enumerate(battle.enemy_targets[frame])
        if agent >= 0 and battle.exists[frame, agent, ALLIES + target]
    }
    assert min(len(team), len(enemy)) > 3
    assert arrows(page, ":not(.enemy)") == team
    assert arrows(page, ".enemy") == enemy

    target = battle.actions[frame, chosen] - MOVES
    assert page.text_content("#action .taken span") == f"on enemy {target}"
    assert_allclose(
        marks(page, ".target"), marks(page, f".entity[data-row='{ALLIES + target}']"), atol=0.5
    )
    page.uncheck("#show-actions")
    assert arrows(page, "") == {(f"agent {chosen}", f"target {target}")}
    page.check("#show-actions")


def test_deaths_are_marked_where_the_slider_reaches_them(page, battle):
    assert page.text_content("#summary").endswith("lost")
    died_at = battle.alive.sum(0)
    assert page.locator("#agent-deaths i").count() == len(set(died_at))

    frame = sorted(set(died_at))[3]
    dead = np.flatnonzero(died_at == frame)
    x, _ = middle(page, "#agent-deaths i:nth-child(4)")
    page.mouse.click(x, middle(page, "#scrubber")[1])
    assert place(page)[0] == frame
    assert page.text_content("#just-died").startswith(f"Died: agent {', '.join(map(str, dead))}")

    go_to(page, frame, dead[0])
    assert page.inner_text("#notice").startswith(f"Agent {dead[0]} is out")
    assert page.locator("#world [data-agent]").count() == battle.alive[frame].sum()
    page.keyboard.press("End")
    assert page.locator("#world .entity").count() > 0


def test_guesses_lie_beneath_agents_and_health_above_them(page, battle, melee):
    # With every mark made solid to the pointer, the browser tells which is painted on top.
    on_top = """(marks) => {
      const solid = document.head.appendChild(document.createElement("style"));
      solid.textContent = "#world :not(.label) { pointer-events: visiblePainted !important }";
      const tops = marks.map((mark) => {
        const { e: x, f: y } = mark.getScreenCTM();
        return document.elementFromPoint(x, y).closest("g").classList[0];
      });
      solid.remove();
      return tops;
    }"""
    assert page.locator("#world .guess").count() > 3
    assert set(page.eval_on_selector_all("#world .guess", on_top)) <= {"entity", "health"}
    assert set(page.eval_on_selector_all("#world .health", on_top)) == {"health"}

    row = battle.unseen[melee].argmax()
    living = np.flatnonzero(battle.alive[melee[0]])
    beneath = living[row % len(living)]
    page.mouse.click(*middle(page, f"#world [data-agent='{beneath}'] polygon"))
    assert place(page)[1] == beneath != melee[1]

    page.uncheck("#show-guesses")
    assert page.locator("#world .guess, #world .miss").count() == 0
    page.check("#show-guesses")
    assert page.locator("#world .guess").count() > 0


def test_zoom_pulls_a_crowd_apart_around_the_chosen_agent(page):
    def spread():
        return np.ptp(marks(page, ".entity"), axis=0).max()

    whole, width = marks(page, ".entity"), spread()
    page.click("#zoom-in")
    page.keyboard.press("+")
    page.keyboard.press("+")
    assert spread() == pytest.approx(8 * width, rel=1e-3)
    assert_allclose(marks(page, ".chosen"), [[500, 500]], atol=0.5)

    chosen, start = place(page), middle(page, "#world .chosen polygon")
    page.mouse.move(*(start + 50))
    page.mouse.down()
    page.mouse.move(*(start + 10))
    page.mouse.up()
    assert_allclose(middle(page, "#world .chosen polygon"), start - 40, atol=1.5)
    assert place(page) == chosen

    page.click("#zoom-fit")
    assert_allclose(marks(page, ".entity"), whole, atol=0.01)

    x, y = middle(page, "#world")
    fingers = page.context.new_cdp_session(page)
    for phase, reaches in ("Start", (-40, 40)), ("Move", (-120, 120)), ("End", ()):
        points = [{"id": id, "x": x + reach, "y": y} for id, reach in enumerate(reaches)]
        fingers.send("Input.dispatchTouchEvent", {"type": f"touch{phase}", "touchPoints": points})
    assert spread() == pytest.approx(3 * width, rel=0.02)


def test_it_opens_closed_in_on_the_fighting_and_ends_on_who_won(page):
    page.keyboard.press("0")
    whole = np.ptp(marks(page, ".entity"), axis=0).max()
    page.reload()
    page.wait_for_selector("#world .entity")
    assert np.ptp(marks(page, ".entity"), axis=0).max() > 1.5 * whole
    assert (abs(np.vstack([marks(page, ".chosen"), marks(page, ".target")]) - 500) < 500).all()
    assert not page.is_visible("#outcome")
    page.keyboard.press("End")
    assert page.inner_text("#outcome") == "Lost"


def test_a_click_keeps_following_and_a_drag_says_that_it_has_stopped(page):
    page.keyboard.press("+")
    page.keyboard.press("+")
    start = middle(page, "#world .chosen polygon")
    page.mouse.click(*start)
    page.keyboard.press("ArrowRight")
    assert page.is_checked("#follow")
    assert_allclose(marks(page, ".chosen"), [[500, 500]], atol=0.5)
    page.mouse.down()
    page.mouse.move(*(start + 60))
    page.mouse.up()
    assert not page.is_checked("#follow")
    page.check("#follow")
    assert_allclose(marks(page, ".chosen"), [[500, 500]], atol=0.5)


def test_the_picture_holds_still_when_the_agent_dies(page, battle):
    agent = int(battle.alive.sum(0).argmin())
    last = battle.alive[:, agent].sum() - 1
    other = int(battle.alive[last + 1].argmax())
    go_to(page, last, agent)
    page.keyboard.press("+")
    page.keyboard.press("+")
    before = marks(page, f"[data-agent='{other}']")
    page.keyboard.press("ArrowRight")
    walked = np.diff(battle.places[last : last + 2, other, 0], axis=0) * [1, -1]
    moved = marks(page, f"[data-agent='{other}']") - before
    assert_allclose(moved, 4 * 1000 * walked / battle.span, atol=1)


def test_a_reload_during_play_keeps_the_step(page, melee):
    page.click("#play")
    page.locator("#clock", has_not_text=f"step {melee[0]} ").wait_for()
    page.reload()
    page.wait_for_selector("#world .entity")
    assert place(page)[0] > melee[0]


@pytest.mark.parametrize("size", [(320, 568), (390, 664), (667, 340), (700, 600), (959, 700)])
def test_the_picture_and_every_control_fit_a_small_screen(page, melee, size):
    page.set_viewport_size(dict(zip(("width", "height"), size, strict=True)))
    page.evaluate("scrollTo(0, 0)")
    script = "all => all.map(e => e.getBoundingClientRect()).map(b => [b.right, b.bottom, b.width])"
    boxes = np.array(page.eval_on_selector_all("#world, #stage button, #stage input", script))
    assert (boxes[:, :2] <= size).all()
    assert boxes[0, 2] > 0.5 * min(size)
    assert page.evaluate("document.documentElement.scrollWidth") == size[0]

    page.touchscreen.tap(*middle(page, "#forward"))
    assert place(page)[0] == melee[0] + 1


def test_space_presses_what_has_the_focus_and_otherwise_plays(page, melee):
    for selector in ("#back", "#agents button:nth-child(5)", "#show-attention"):
        page.press(selector, "Space")
    assert place(page) == (melee[0] - 1, 4)
    assert not page.is_checked("#show-attention")
    assert page.text_content("#play") == "Play"
    page.check("#show-attention")

    page.press("#scrubber", "Space")
    page.locator("#clock", has_not_text=f"step {melee[0] - 1} ").wait_for()
    page.press("#play", "Space")
    assert page.text_content("#play") == "Play"
    assert page.evaluate("location.hash") == f"#agent=4&step={place(page)[0]}"


def test_the_address_keeps_the_agent_and_the_step(page, battle, melee):
    page.reload()
    page.wait_for_selector("#world .entity")
    assert place(page) == melee
    visit = "hash => new Promise(done => { addEventListener('hashchange', done); location = hash })"
    for address, expected in {
        "#step=7&agent=10": (7, 10),
        "#agent=99&step=9999": (len(battle.actions), ALLIES - 1),
        "#agent=-1&step=<b>": (0, 0),
    }.items():
        page.evaluate(visit, address)
        assert place(page) == expected


def test_it_is_dark_on_a_dark_screen_and_light_on_paper(page):
    def brightness():
        return np.median(Image.open(io.BytesIO(page.screenshot())).convert("L"))

    assert brightness() > 230
    page.emulate_media(color_scheme="dark")
    assert brightness() < 40
    page.emulate_media(media="print")
    assert brightness() > 230
    assert not page.is_visible("#play")
    assert len(re.findall(rb"/Type /Page\b", page.pdf(format="A4"))) == 1


@pytest.mark.parametrize("most", [1, 2, 3])
def test_a_thinned_gif_ends_on_the_last_frame(most, battle, monkeypatch):
    drawn, frame = [], gif._Frame
    monkeypatch.setattr(gif, "MAX_FRAMES", most)
    monkeypatch.setattr(gif, "_Frame", lambda *given: drawn.append(given[1]) or frame(*given))
    gif.render_gif(battle)
    assert (len(drawn), drawn[-1]) == (most, np.flatnonzero(battle.alive.any(1))[-1])


def test_a_gif_shows_the_attacks_of_both_sides(battle, melee, monkeypatch):
    monkeypatch.setattr(gif, "MAX_FRAMES", 2)

    def picture(**changes):
        """Of a GIF that starts at the melee."""
        arrays = {k: v for k, v in vars(battle).items() if getattr(v, "ndim", 0) > 1} | changes
        late = dataclasses.replace(battle, **{k: v[melee[0] :] for k, v in arrays.items()})
        image = Image.open(io.BytesIO(gif.render_gif(late)))
        return np.asarray(image.convert("RGB"), int)[: image.width]

    peace = {"actions": 0 * battle.actions, "enemy_targets": 0 * battle.enemy_targets - 1}
    blank = picture(**peace).min(-1) > 230
    red, _, blue = picture()[blank].T
    assert (blue > red + 60).sum() > 50
    assert (red > blue + 60).sum() > 50
