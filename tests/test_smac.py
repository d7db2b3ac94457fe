"""The StarCraft II adapters, against vectors recorded from SMAC's code and against built ones."""

import importlib
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import TINY, metrics, reference
from recorded_starcraft import StarCraft2Env, load_traces

import ma2rl
from ma2rl.core.errors import InputError
from ma2rl.envs import make_env
from ma2rl.envs.adapters import starcraft
from ma2rl.envs.tasks import smac, smacv2

# Each recorded map's allies in order, and the enemy that each type bit stands for.
RECORDED = {
    "3m": (["marine"] * 3, ["marine"]),
    "2s3z": (["stalker"] * 2 + ["zealot"] * 3, ["zealot", "stalker"]),
    "5m_vs_6m": (["marine"] * 5, ["marine"]),
    "3s_vs_5z": (["stalker"] * 3, ["zealot"]),
}
MOVES = ("can_north", "can_south", "can_east", "can_west")

PACKAGES = {
    "smac/__init__.py": "",
    "smac/env.py": Path(__file__).with_name("recorded_starcraft.py").read_text(),
    "pysc2/__init__.py": "",
    "pysc2/lib/sc_process.py": "class SC2LaunchError(Exception): pass",
    "pysc2/run_configs.py": (
        "import os, types\n"
        "def get():\n"
        "    os.listdir(os.environ['SC2PATH'])\n"
        "    return types.SimpleNamespace(data_dir=os.environ['SC2PATH'])\n"
    ),
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts modules where this process and its workers find them, and unloads them afterwards."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site))

    def write(files):
        for name, text in files.items():
            (site / name).parent.mkdir(parents=True, exist_ok=True)
            (site / name).write_text(text)
        importlib.invalidate_caches()

    yield write
    for name in list(sys.modules):
        if name.partition(".")[0] in ("smac", "smacv2", "pysc2"):
            del sys.modules[name]


@pytest.fixture
def game(install, tmp_path, monkeypatch):
    """An installation whose game plays back the recordings."""
    path, log = reference("smac_traces.json.gz"), tmp_path / "game.log"
    maps = tmp_path / "StarCraftII" / "Maps" / "SMAC_Maps"
    maps.mkdir(parents=True)
    for file in (log, *(maps / f"{name}.SC2Map" for name in RECORDED)):
        file.touch()
    install(PACKAGES)
    monkeypatch.setenv("SC2PATH", str(maps.parents[1]))
    monkeypatch.setenv("RECORDED_TRACES", str(path))
    monkeypatch.setenv("RECORDED_LOG", str(log))
    return SimpleNamespace(traces=load_traces(str(path)), events=lambda: log.read_text().split())


def play_back(name, steps):
    """The observation of every recorded step, and the outcome of all but the first."""
    simulator = pickle.loads(pickle.dumps(make_env(f"smac:{name}").start))()
    first = simulator.reset(0)
    later, outcomes = zip(*(simulator.step(step["actions"]) for step in steps[1:]), strict=True)
    return [first, *later], outcomes


def named(row, layout=smac.LAYOUT):
    """A row's columns that are not zero."""
    pairs = zip(layout.features, row.tolist(), strict=True)
    return {name: value for name, value in pairs if abs(value) > 1e-5}


def row_of(**columns):
    return pytest.approx({name: x for name, x in columns.items() if abs(x) > 1e-5}, abs=2e-5)


def condition(columns, shields, unit):
    return {"health": columns[0], "shield": columns[1] if shields else 0, unit: 1}


def enemy_type(columns, names):
    return names[np.argmax(columns[-len(names) :])]


@pytest.mark.parametrize("name", RECORDED)
def test_the_actor_gets_what_smac_observes_and_no_more(game, name):
    trace, (allies, enemy_types) = game.traces[name], RECORDED[name]
    facts = SimpleNamespace(**trace["attributes"])
    observations, _ = play_back(name, trace["steps"])

    for step, observation in zip(trace["steps"], observations, strict=True):
        for agent, vector in enumerate(step["obs"]):
            stream = iter(vector)

            def take(count, stream=stream):
                return [next(stream) for _ in range(count)]

            def other(side, shields, unit=None):
                flag, distance, dx, dy, *rest = take(5 + shields + facts.unit_type_bits)
                place = {"distance": 9 * distance / 4, "dx": 9 * dx / 4, "dy": 9 * dy / 4}
                state = condition(rest, shields, unit or enemy_type(rest, enemy_types))
                return {side: 1, "in_range": flag * (side == "enemy"), **place, **state}

            moves = dict(zip(MOVES, take(4), strict=True))
            enemies = [other("enemy", facts.shield_bits_enemy) for _ in range(facts.n_enemies)]
            mates = allies[:agent] + allies[agent + 1 :]
            others = [other("ally", facts.shield_bits_ally, unit) for unit in mates]
            state = condition(list(stream), facts.shield_bits_ally, allies[agent])
            expected = [{"self": 1, **moves, **state}, *others, *enemies]

            seen = observation.entities[agent] * observation.visible[agent, :, None]
            for row, columns in zip(seen, expected, strict=True):
                assert named(row) == (row_of(**columns) if columns["health"] else {})


@pytest.mark.parametrize("name", RECORDED)
def test_hidden_rows_hold_the_state(game, name):
    trace, (allies, enemy_types) = game.traces[name], RECORDED[name]
    facts = SimpleNamespace(**trace["attributes"])
    observations, _ = play_back(name, trace["steps"])
    hidden_and_living = 0

    for step, observation in zip(trace["steps"], observations, strict=True):
        units = [
            ("ally", x, y, condition([health, *rest], facts.shield_bits_ally, unit))
            for unit, (health, _, x, y, *rest) in zip(allies, step["allies"], strict=True)
        ]
        for health, x, y, *rest in step["enemies"]:
            unit = enemy_type([health, *rest], enemy_types)
            units.append(("enemy", x, y, condition([health, *rest], facts.shield_bits_enemy, unit)))

        for agent, row in np.argwhere(~observation.visible):
            _, own_x, own_y, own = units[agent]
            side, x, y, state = [units[agent], *units[:agent], *units[agent + 1 :]][row]
            dx, dy = (x - own_x) * facts.max_distance_x / 4, (y - own_y) * facts.max_distance_y / 4
            living = own["health"] > 0 and state["health"] > 0
            expected = row_of(**{side: 1}, dx=dx, dy=dy, distance=np.hypot(dx, dy), **state)
            assert named(observation.entities[agent, row]) == (expected if living else {})
            hidden_and_living += living
    assert hidden_and_living > 0


@pytest.mark.parametrize("name", RECORDED)
def test_visibility_actions_and_targets_are_smacs(game, name):
    steps, size = game.traces[name]["steps"], make_env(f"smac:{name}").size
    observations, _ = play_back(name, steps)

    for step, observation in zip(steps, observations, strict=True):
        assert observation.entities.shape == (size.agents, size.rows, len(smac.LAYOUT.features))
        assert observation.present.all()
        assert observation.action_mask.tolist() == step["avail_actions"]
        for agent, sees in enumerate(step["visibility"]):
            alive = step["allies"][agent][0] > 0
            assert observation.alive[agent] == alive
            assert observation.visible[agent].tolist() == [alive, *sees[:agent], *sees[agent + 1 :]]
            assert observation.target_rows[agent].tolist() == list(range(size.agents, size.rows))


@pytest.mark.parametrize(
    ("name", "terminated", "truncated", "won"),
    [("3m", True, False, True), ("5m_vs_6m", True, False, False), ("2s3z", False, True, False)],
)
def test_a_win_a_defeat_and_a_time_limit_differ(game, name, terminated, truncated, won):
    steps = game.traces[name]["steps"]
    _, outcomes = play_back(name, steps)
    *earlier, last = outcomes

    assert [one.reward for one in outcomes] == pytest.approx([s["reward"] for s in steps[1:]])
    assert not any(one.done or one.won for one in earlier)
    assert (last.terminated, last.truncated, last.won) == (terminated, truncated, won)


def stand_still(simulator, observation):
    """Plays an episode out. Returns the last two observations and the last outcome."""
    while True:
        after, outcome = simulator.step(observation.alive.astype(int))
        if outcome.done:
            return observation, after, outcome
        observation = after


def test_the_game_is_launched_once_and_only_to_play(game):
    simulator = make_env("smac:3m").start()
    assert game.events() == []
    for seed in range(3):
        stand_still(simulator, simulator.reset(seed))
    simulator.close()
    assert game.events() == ["launch", "close"]


def test_a_reset_within_the_first_episode_leaves_no_second_game(game):
    simulator = make_env("smac:3m").start()
    simulator.reset(0)
    simulator.reset(1)
    assert game.events() == ["launch", "close", "launch"]


@pytest.mark.parametrize("episodes_before", [0, 1])
def test_a_crash_cuts_the_episode_short_and_replaces_the_game(game, monkeypatch, episodes_before):
    monkeypatch.setenv("RECORDED_CRASH_AT", str(44 * episodes_before + 5))
    simulator = make_env("smac:3m").start()
    for seed in range(episodes_before + 1):
        before, after, outcome = stand_still(simulator, simulator.reset(seed))

    assert (outcome.reward, outcome.terminated, outcome.truncated, outcome.won) == (0, 0, 1, 0)
    np.testing.assert_array_equal(after.entities, before.entities)
    assert simulator.reset(9).alive.all()
    assert game.events() == ["launch", "crash", "close", "launch"]


def test_training_outlasts_crashes_and_its_policy_plays_every_map(game, tmp_path, monkeypatch):
    monkeypatch.setenv("RECORDED_CRASH_AT", "5")
    out = tmp_path / "run"
    policy = ma2rl.train("smac:3m", steps=96, out=out, workers=1, progress=False, **TINY)

    # Each of the 4 copies takes 24 steps, and so crashes 4 times.
    updates = [line for line in metrics(out) if "train" in line]
    assert updates[-1]["steps"] == 96
    assert sum(line["train"]["smac:3m"]["episodes"] for line in updates) == 16
    assert [game.events().count(event) for event in ("crash", "launch", "close")] == [16, 20, 20]

    # The playback refuses any action that is not legal.
    monkeypatch.delenv("RECORDED_CRASH_AT")
    scores = ma2rl.evaluate(policy, [f"smac:{name}" for name in RECORDED], 1, in_process=True)
    returns = [sum(step["reward"] for step in game.traces[name]["steps"][1:]) for name in RECORDED]
    assert [score.return_mean for score in scores] == pytest.approx(returns)
    assert [score.win_rate for score in scores] == [1, 0, 0, 0]


def fail_by_raising(game):
    raise KeyError("no unit 0")


def fail_by_restarting(game):
    game.force_restarts += 1
    return [], []


def fail_by_returning_nothing(game):
    return None


def battle_whose_launches_fail(*failures):
    remaining = list(failures)

    class Unreliable(StarCraft2Env):
        def reset(self):
            result = super().reset()
            return remaining.pop(0)(self) if remaining else result

    roster = smac.ROSTERS["3m"]
    scenario = starcraft.Scenario(smac.LAYOUT, roster, "3m", lambda seed: Unreliable("3m", seed))
    return starcraft.Battle(scenario)


@pytest.mark.parametrize("fail", [fail_by_raising, fail_by_restarting, fail_by_returning_nothing])
def test_a_failed_reset_is_tried_again_on_a_new_game(game, fail):
    assert battle_whose_launches_fail(fail, fail).reset(0).alive.all()
    assert game.events() == ["launch", "close", "launch", "close", "launch"]


def test_a_game_that_never_starts_is_reported_and_closed(game):
    with pytest.raises(RuntimeError, match=r"3 times in a row.*no unit 0"):
        battle_whose_launches_fail(*[fail_by_raising] * 3).reset(0)
    assert game.events() == ["launch", "close"] * 3


def built(layout, roster, allies, enemies, *, legal, unseen=()):
    """Observes a game of 30 by 20 whose units are (type bit, x, y), at half health, unshielded.

    `legal` lists each agent's legal targets, and `unseen` the (agent, enemy) pairs left blank.
    """
    agents, bits = len(allies), np.eye(3)
    state = {
        "allies": np.array([[0.5, 0.7, x / 30, y / 20, *bits[bit]] for bit, x, y in allies]),
        "enemies": np.array([[0.5, x / 30, y / 20, *bits[bit]] for bit, x, y in enemies]),
    }
    others = np.ones((agents, len(enemies) + agents - 1, 8))
    for pair in unseen:
        others[pair] = 0
    own = np.ones((agents, 6 if layout == smacv2.LAYOUT else 4))
    actions = np.zeros((agents, 6 + max(agents, len(enemies))), int)
    for agent, targets in enumerate(legal):
        actions[agent, [1, 2, *(6 + target for target in targets)]] = 1
    game = SimpleNamespace(
        n_agents=agents,
        n_enemies=len(enemies),
        shield_bits_ally=0,
        shield_bits_enemy=0,
        max_distance_x=30,
        max_distance_y=20,
        get_state_dict=lambda: state,
        get_obs=lambda: list(np.hstack([actions[:, 2:6], others.reshape(agents, -1), own])),
        get_avail_actions=actions.tolist,
        get_obs_move_feats_size=lambda: 4,
        get_obs_enemy_feats_size=lambda: (len(enemies), 8),
        get_obs_ally_feats_size=lambda: (agents - 1, 8),
    )
    return starcraft.observe(game, starcraft.Scenario(layout, roster, "built", lambda seed: game))


def test_a_medivac_targets_its_allies():
    marauder, marine, medivac = range(3)
    allies = [(marauder, -4, 0), (medivac, 0, 0), (marine, 0, 2)]
    enemies = [(marine, 4, 0), (medivac, 8, 0), (marine, 8, 4), (marauder, 8, 8)]
    team = built(smac.LAYOUT, smac.ROSTERS["MMM2"], allies, enemies, legal=[[], [0, 2], [0]])

    assert team.target_rows.tolist() == [[3, 4, 5, 6], [1, 0, 2, 0], [3, 4, 5, 6]]
    assert [named(row) for row in team.entities[1, :4]] == [
        row_of(self=1, can_north=1, health=0.5, medivac=1),
        row_of(ally=1, dx=-1, distance=1, in_range=1, health=0.5, marauder=1),
        row_of(ally=1, dy=0.5, distance=0.5, in_range=1, health=0.5, marine=1),
        row_of(enemy=1, dx=1, distance=1, health=0.5, marine=1),
    ]


def test_smacv2_terrans_that_outnumber_the_enemy_have_an_action_for_each_ally():
    marine, marauder, medivac = range(3)
    roster = starcraft.Roster(smacv2.RACES["terran"], smacv2.RACES["terran"])
    allies = [(marine, -8, 4), (marauder, 0, 0), (medivac, 0, 2)]
    team = built(smacv2.LAYOUT, roster, allies, [(marauder, 4, 0)], legal=[[], [0], [1]])

    assert team.target_rows.tolist() == [[3, 0, 0], [3, 0, 0], [1, 2, 0]]
    in_range = team.entities[..., smacv2.LAYOUT.features.index("in_range")]
    assert np.argwhere(in_range).tolist() == [[1, 3], [2, 2]]
    assert [named(row, smacv2.LAYOUT) for row in team.entities[0, :2]] == [
        row_of(self=1, can_north=1, x=-0.5, y=0.25, health=0.5, marine=1),
        row_of(ally=1, dx=2, dy=-1, distance=5**0.5, health=0.5, marauder=1),
    ]


def test_an_enemy_that_smacv2_blanks_is_hidden_however_near():
    roster = starcraft.Roster(smacv2.RACES["zerg"], smacv2.RACES["zerg"])
    allies, enemies = [(0, 0, 0), (1, 0, 1)], [(2, 1, 0), (1, 4, 0)]
    team = built(smacv2.LAYOUT, roster, allies, enemies, legal=[[0], []], unseen=[(0, 0)])

    assert np.argwhere(~team.visible).tolist() == [[0, 2]]
    assert team.action_mask[0, 6]
    assert named(team.entities[0, 2], smacv2.LAYOUT) == row_of(
        enemy=1, dx=0.25, distance=0.25, in_range=1, health=0.5, baneling=1
    )


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("smac:5m_vs_6n", "Did you mean '5m_vs_6m'"),
        ("smac:mmm2", "Choose from: .*MMM2"),
        ("smacv2:5m_vs_6m", "such as protoss_5_vs_5"),
        ("smacv2:protos_5_vs_5", "Did you mean 'protoss'"),
        ("smacv2:zerg_0_vs_5", "from 1 to"),
    ],
)
def test_a_wrong_name_is_refused_before_the_package_is_needed(task, message):
    with pytest.raises(InputError, match=message):
        make_env(task)


@pytest.mark.parametrize("task", ["smac:3m", "smacv2:zerg_5_vs_5"])
def test_a_missing_package_comes_with_its_install_command(monkeypatch, task):
    package = task.partition(":")[0]
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(
        InputError, match=rf"pip install -e \. git\+https://\S+/oxwhirl/{package}\.git"
    ):
        make_env(task)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "the one on PyPI is unrelated"),
        ("raise TypeError('Descriptors cannot be created.\\nMore')", r"created\)\. Its protobuf"),
    ],
)
def test_the_wrong_smac_and_the_wrong_protobuf_are_named(install, source, message):
    install({"smac/__init__.py": source})
    with pytest.raises(InputError, match=message):
        make_env("smac:3m")


def test_a_missing_map_and_a_missing_game_say_where_to_get_them(game, tmp_path, monkeypatch):
    next(tmp_path.rglob("3m.SC2Map")).unlink()
    with pytest.raises(InputError, match=r"3m\.SC2Map is missing.*oxwhirl/smac/releases"):
        make_env("smac:3m")
    monkeypatch.setenv("SC2PATH", str(tmp_path / "elsewhere"))
    with pytest.raises(InputError, match=r"not found.*elsewhere.*Blizzard.*SC2PATH"):
        make_env("smac:3m")


def test_both_packages_in_one_process_are_refused(game, install):
    install({"smacv2/env.py": ""})
    importlib.import_module("smacv2.env")
    with pytest.raises(InputError, match="its own process"):
        make_env("smac:3m").start().reset(0)
