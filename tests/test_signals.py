"""Signals in SUMO: what they show, what detectors read, and how delay is counted."""

import gzip
import itertools
import re
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import crossroads
import numpy as np
import pytest
from crossroads import ALL_RED, GREENS, LEAST, PROGRAM, YELLOW, flows, play, scenario

from ma2rl.core.errors import InputError
from ma2rl.signals import FEATURES, City, Options
from ma2rl.signals.generator import generate, netconvert
from ma2rl.signals.simulation import libsumo

pytestmark = pytest.mark.long
LOG = '<timedEvent type="SaveTLSStates" source="c" dest="states.xml"/>'


def policies():
    rng = np.random.default_rng(0)
    return {
        "random": lambda table: rng.integers(table.action_mask.shape[1], size=len(table.present)),
        "restless": lambda table: table.action_mask[:, 1:].argmax(1) + 1,
        "stubborn": lambda table: np.zeros(len(table.present), int),
        "illegal": lambda table: (~table.action_mask).argmax(1),
        "absurd": lambda table: rng.choice([-1, 99], len(table.present)),
    }


def runs(values):
    return [(value, len(list(run))) for value, run in itertools.groupby(values)]


def logged_states(path, options, choose, control="actions"):
    """By step of the simulation, as SUMO itself logs them."""
    with City(path, options, control) as city:
        play(city, choose)
        log = ElementTree.parse(Path(city._outputs.name, "states.xml"))
    return [each.get("state") for each in log.getroot()]


@pytest.mark.parametrize(("interval", "tick"), [(1, 1), (3, 1), (7, 1), (3, 0.5)])
@pytest.mark.parametrize("policy", [*policies(), "actuated"])
def test_whatever_is_asked_sumo_shows_safe_states(policy, interval, tick, tmp_path):
    path = scenario(tmp_path, additional=PROGRAM + LOG, step_length=tick)
    options, control = Options(interval=interval, max_wait=60), "actions"
    if policy == "actuated":
        policy, control = "stubborn", "actuated"
    states = logged_states(path, options, policies()[policy], control)

    greens = [(state, steps * tick) for state, steps in runs(states)[:-1] if state in GREENS]
    assert len(greens) > 5
    assert min(seconds for _, seconds in greens) >= LEAST
    for state in set(states):  # All that may move is within one of the program's phases.
        assert any(
            all(x == "r" or y != "r" for x, y in zip(state, green, strict=True)) for green in GREENS
        )
    for link in range(12):
        lights = runs(state[link].upper() for state in states)
        assert "GR" not in "".join(light for light, _ in lights)
        assert all(steps * tick >= YELLOW for light, steps in lights[:-1] if light == "Y")
    for step, (before, after) in enumerate(itertools.pairwise(states), 1):
        if any(x == "r" and y in "Gg" for x, y in zip(before, after, strict=True)):
            assert "y" not in "".join(states[step - round(ALL_RED / tick) : step + 1])


@pytest.mark.parametrize("failed", [0, 1])
@pytest.mark.parametrize("policy", policies())
def test_no_approach_waits_for_ever_even_if_its_detector_has_failed(policy, failed, tmp_path):
    path = scenario(tmp_path, additional=PROGRAM + LOG)
    states = logged_states(path, Options(max_wait=40, failed=failed), policies()[policy])
    for straight_on in (1, 4, 7, 10):
        reds = [n for light, n in runs(state[straight_on] for state in states) if light == "r"]
        # The first car takes 22 s to come, and two other phases may be overdue before it.
        assert max(reds) <= 40 + 22 + 3 * (LEAST + YELLOW + ALL_RED + 3)


def test_the_delay_of_the_scenarios_own_program_is_that_of_plain_sumo(tmp_path):
    path = scenario(tmp_path, flows(period=2))  # More than the streets can hold.
    words = ["-c", path, "--seed", "7", "--time-to-teleport", "-1", "--tripinfo-output", "t.xml"]
    words += ["--tripinfo-output.write-unfinished", "--tripinfo-output.write-undeparted"]
    subprocess.run([netconvert().with_name("sumo"), *words], cwd=tmp_path, check=True)
    trips = [each.attrib for each in ElementTree.parse(tmp_path / "t.xml").getroot()]
    with City(path, control="fixed") as city:
        scores, lost = play(city, policies()["random"], seed=7)

    delays = [float(each["timeLoss"]) + float(each["departDelay"]) for each in trips]
    assert sum(float(each["depart"]) < 0 for each in trips) > 100
    assert (scores["vehicles"], scores["delay"]) == (4 * 300, pytest.approx(np.mean(delays)))
    assert scores["throughput"] == sum(float(each["arrival"]) >= 0 for each in trips)
    assert lost == pytest.approx(sum(delays), rel=0.03)


def test_keeping_cars_out_gains_nothing_even_if_the_scenario_would_drop_them(tmp_path):
    path = scenario(tmp_path, flows("e", period=4), max_depart_delay=5, time_to_teleport=20)
    with City(path, Options(max_wait=3600)) as city:
        scores, _ = play(city, policies()["stubborn"])
    assert (scores["vehicles"], scores["throughput"]) == (150, 0)
    assert scores["delay"] == pytest.approx(300, abs=20)  # Each loses all the time that is left.


def amounts(table, name, kind):
    rows = table.entities[0][table.entities[0, :, FEATURES.index(kind)] == 1]
    return np.expm1(rows[:, FEATURES.index(name)])


@pytest.mark.parametrize("reach", [30, 100, 400])
def test_a_detector_counts_the_queue_within_its_reach(reach, tmp_path):
    with City(scenario(tmp_path, flows("e", period=5)), Options(reach, max_wait=3600)) as city:
        city.reset(0)
        for _ in range(40):
            table = city.step([0]).table
        sumo = libsumo()
        cars, length = sumo.lane.getLastStepVehicleIDs("ec_0"), sumo.lane.getLength("ec_0")
        halted = sum(
            length - sumo.vehicle.getLanePosition(car) <= reach and sumo.vehicle.getSpeed(car) < 1
            for car in cars
        )
    assert halted > 3
    np.testing.assert_allclose(amounts(table, "halted", "lane"), [0, halted, 0, 0], rtol=1e-5)
    np.testing.assert_allclose(amounts(table, "halted", "phase"), [0, 0, halted], rtol=1e-5)


def test_nothing_of_the_traffic_gets_past_failed_detectors(tmp_path):
    def tables(folder, routes):
        seen = []
        with City(scenario(tmp_path / folder, routes), Options(failed=1, seconds=200)) as city:
            play(city, lambda table: seen.append(table) or [0])
        return [each._replace(entities=each.entities * each.visible[..., None]) for each in seen]

    light, heavy = tables("a", flows("n", period=30)), tables("b", flows(period=3))
    assert (light[0].present & ~light[0].visible).sum() == 4
    np.testing.assert_equal(light, heavy)


def test_a_seed_decides_the_traffic_and_the_failures(tmp_path):
    with City(scenario(tmp_path), Options(failed=0.5, seconds=150)) as city:
        results = [(play(city, lambda _: [0], x)[0], city.failed) for x in (1, 1, 2, 3)]
    assert results[0] == results[1]
    assert len({scores["delay"] for scores, _ in results}) == 3
    assert {len(failed) for _, failed in results} == {2}
    assert len({frozenset(failed) for _, failed in results}) > 1


def test_files_as_people_save_them_give_the_same_scores(tmp_path, monkeypatch):
    with City(scenario(tmp_path / "plain")) as city:
        expected, _ = play(city, policies()["restless"])
    folder = tmp_path / "My Stadt ä"
    crossroads.network(folder / "net", out="osm.net.xml.gz")
    for arms in ("ne", "sw"):
        routes = gzip.compress(f"<routes>{flows(arms)}</routes>".encode())
        (folder / f"{arms}.rou.xml.gz").write_bytes(routes)
    (folder / "tls.xml").write_text(f"<additional>{PROGRAM}</additional>")
    (folder / "data.xml").write_text('<additional><edgeData id="a" file="kept.xml"/></additional>')
    (folder / "run").mkdir()
    crossroads.configure(
        folder / "run",
        net_file="../net/osm.net.xml.gz",
        route_files="../ne.rou.xml.gz,../sw.rou.xml.gz",
        additional_files="../tls.xml,../data.xml",
        tripinfo_output="../kept.xml",
        summary_output=folder / "summary.xml",
        end="0:10:00",
        verbose="true",
        mesosim="true",
        vehroute_output="trips.xml",
        **{"save-state.period": 100, "save-state.period.keep": 1, "save-state.prefix": "state"},
    )
    (folder / "kept.xml").write_text("last week's results")
    (folder / "run" / "state_0.00.xml.gz").touch()
    before = sorted(folder.rglob("*"))
    monkeypatch.chdir(tmp_path)
    for control in ("actuated", "actions"):
        with City(Path(folder.name, "run", "city.sumocfg"), control=control) as city:
            scores, _ = play(city, policies()["restless"])
    assert scores == expected
    assert sorted(folder.rglob("*")) == before
    assert (folder / "kept.xml").read_text() == "last week's results"


@pytest.mark.parametrize("control", ["actions", "actuated"])
def test_a_pedestrian_calls_for_green_and_crosses(control, tmp_path):
    walker = '<person id="p" depart="0" departPos="280"><walk from="ec" to="cw"/></person>'
    path = scenario(tmp_path, walker + flows("n"), additional="")
    crossroads.network(
        tmp_path,
        "--sidewalks.guess",
        "--sidewalks.guess.max-speed",
        "20",
        "--crossings.guess",
        "--crossings.guess.speed-threshold",
        "20",
    )
    with City(path, Options(max_wait=30), control) as city:
        city.reset(0)
        assert len(city.junctions[0].program.phases) == 2
        person = libsumo().person
        while person.getIDCount() == 0 or person.getRoadID("p") != "cw":
            city.step([0])
            assert city.time < 120


def test_joined_signals_are_one_agent(tmp_path):
    places = {"a": (0, 0), "b": (25, 0), "w": (-200, 0), "e": (225, 0), "n": (0, 200)}
    places["s"], kinds = (25, -200), ("priority", "traffic_light")
    nodes = "".join(
        f'<node id="{name}" x="{x}" y="{y}" type="{kinds[name in "ab"]}"/>'
        for name, (x, y) in places.items()
    )
    edges = "".join(crossroads.road(*ends) for ends in ("wa", "ab", "be", "na", "sb"))
    crossroads.convert(tmp_path, nodes, edges, "--tls.join", "--tls.join-dist", "40")
    trips = "".join(
        f'<flow id="{x}" from="{x}" to="{y}" end="100" period="10"/>'
        for x, y in (("wa", "be"), ("na", "bs"), ("sb", "aw"))
    )
    (tmp_path / "routes.xml").write_text(f"<routes>{trips}</routes>")
    # Without an end, it runs until the streets are empty.
    with City(crossroads.configure(tmp_path, net_file="net.xml", route_files="routes.xml")) as city:
        scores, _ = play(city, policies()["restless"])
        assert len(city.junctions) == 1
    assert scores["throughput"] == scores["vehicles"] == 30


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("city.sumocfg", None, "There is no file .*city.sumocfg"),
        ("city.sumocfg", "<configuration><net", "city.sumocfg: unexpected end of input"),
        ("city.sumocfg", "", "SUMO cannot load city.sumocfg"),
        ("net.xml", None, "net.xml.* not accessible"),
        ("net.xml", '<net version="1.20"><edge', "SUMO cannot load .*net.xml"),
        ("routes.xml", None, "routes.xml.* not accessible"),
        ("routes.xml", "<routes/>", "No vehicle of city.sumocfg is due between second 0 and 600"),
        ("routes.xml", '<routes><trip id="a" depart="0" from="x" to="cn"/></routes>', "edge 'x'"),
    ],
)
def test_a_missing_or_broken_file_gets_one_line(file, content, message, tmp_path, capfd):
    path = scenario(tmp_path)
    (tmp_path / file).unlink() if content is None else (tmp_path / file).write_text(content)
    with pytest.raises(InputError, match=message) as error, City(path) as city:
        play(city, policies()["stubborn"])
    assert "\n" not in str(error.value)
    assert capfd.readouterr() == ("", "")
    assert not libsumo().isLoaded()


CALIBRATOR = '<calibrator id="k" edge="ec" pos="9"><flow begin="0" end="9" speed="5"/></calibrator>'


@pytest.mark.parametrize(
    ("folder", "additional", "kind", "message"),
    [
        ("a", "", "NEMA", "Signal c has a NEMA program"),
        ("a", CALIBRATOR, "static", "calibrator k adds and removes vehicles"),
        ("Bonn, Nord", "", "static", "comma"),
    ],
)
def test_what_would_be_misread_is_refused(folder, additional, kind, message, tmp_path):
    path = scenario(tmp_path / folder, additional=additional)
    crossroads.network(tmp_path / folder, "--tls.default-type", kind)
    with pytest.raises(InputError, match=message):
        City(path)


def test_actuated_control_outlasts_a_timetable_and_serves_a_turn_from_a_shared_lane(tmp_path):
    timetable = '<WAUT id="w" refTime="0" startProg="own"><wautSwitch time="60" to="0"/></WAUT>'
    timetable += '<wautJunction wautID="w" junctionID="c"/>'
    protected = re.sub(r'state="\w+', lambda state: state[0].replace("g", "r"), PROGRAM)
    turning = flows() + '<trip id="left" depart="100" from="nc" to="ce"/>'
    path = scenario(tmp_path, turning, additional=protected + timetable)
    with City(path, control="actuated") as city:
        city.reset(0)
        for _ in range(100):
            city.step([0])
        assert libsumo().trafficlight.getProgram("c") == "online"
        assert "left" not in libsumo().vehicle.getIDList()


def test_a_vehicle_that_nobody_calls_is_not_late(tmp_path):
    spare = '<trip id="spare" depart="triggered" from="nc" to="cs"/>'
    due = '<trip id="due" depart="25200" from="nc" to="cs"/>'
    with City(scenario(tmp_path, spare + due, begin=25200, end=25300)) as city:
        scores, _ = play(city, policies()["stubborn"])
    assert (scores["vehicles"], scores["throughput"]) == (1, 1)


def test_a_network_without_signals_is_refused(tmp_path):
    path = scenario(tmp_path, additional="")
    crossroads.network(tmp_path, kind="priority")
    with pytest.raises(InputError, match="has no traffic signal"):
        City(path)


def test_generated_junctions_differ_in_lanes_and_phases(tmp_path):
    crossroads.needs_sumo()
    shapes = set()
    for seed in range(5):
        with City(generate(tmp_path, np.random.default_rng(seed))) as city:
            shapes |= {(len(each.lanes), len(each.program.phases)) for each in city.junctions}
    lanes, phases = map(set, zip(*shapes, strict=True))
    assert len(lanes) > 5
    assert len(phases) > 3
