"""Random networks and their demand, built with netconvert.

Junctions have three to five arms, one to four lanes, and two to eight phases. Turn lanes may be
short, side streets have no signals, and loads run from nearly empty to over capacity.
"""

import itertools
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from ma2rl.core.errors import import_extra

SIGNALS = 8
SECONDS = 900
GRIDS = ((2, 4), (2, 4), (1, 8))
# Vehicles an hour, for each lane that enters the network.
LOADS = 40, 320

Element = tuple[str, Mapping[str, Any]]


class Road(NamedTuple):
    lanes: int
    speed: float


def generate(folder: Path, rng: np.random.Generator) -> Path:
    """Write a scenario, and give its configuration file."""
    plan = _Plan(rng)
    _write(folder / "nodes.xml", "nodes", plan.nodes)
    _write(folder / "edges.xml", "edges", plan.edges)
    _convert(folder, rng)
    _add_split_phases(folder / "net.xml", rng)
    _write(folder / "routes.xml", "routes", [*_vehicle_types(rng), *_trips(plan, rng)])
    options = {"net-file": "net.xml", "route-files": "routes.xml", "end": SECONDS}
    options |= {"ignore-route-errors": True, "xml-validation": "never"}
    _write(scenario := folder / "city.sumocfg", "configuration", _valued(options))
    return scenario


def netconvert() -> Path:
    home = import_extra("sumo", extra="sumo", needed_for="sumo:generated").SUMO_HOME
    return Path(home, "bin", "netconvert")


class _Plan:
    """A bent grid of signals, with some arms left out and others added."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng, self._places = rng, dict[str, np.ndarray]()
        self.nodes: list[Element] = []
        self.edges: list[Element] = []
        self.origins: dict[str, float] = {}
        """By edge, its weight in the demand."""
        self.destinations: dict[str, float] = {}

        shape = GRIDS[rng.integers(len(GRIDS))]
        lines = [np.cumsum(_log_uniform(rng, 70, 450, count)) for count in shape]
        roads = [[self._road() for _ in range(count)] for count in shape]
        cells = list(itertools.product(*map(range, shape)))
        for cell in cells:
            place = np.array([lines[0][cell[0]], lines[1][cell[1]]]) + rng.uniform(-15, 15, 2)
            kind = "traffic_light_right_on_red" if rng.random() < 0.1 else "traffic_light"
            layout = "incoming" if rng.random() < 0.12 else "opposites"
            self._node(_name(cell), place, type=kind, tlLayout=layout)
        for cell in cells:
            arms = [(axis, sign) for axis in (0, 1) for sign in (-1, 1)]
            outer = [(axis, x) for axis, x in arms if not 0 <= cell[axis] + x < shape[axis]]
            missing = outer[rng.integers(len(outer))] if rng.random() < 0.45 else None
            for axis, sign in arms:
                road, way = roads[1 - axis][cell[1 - axis]], sign * np.eye(2, dtype=int)[axis]
                if (axis, sign) not in outer and sign > 0:
                    self._block(_name(cell), _name(cell + way), road)
                elif (axis, sign) in outer and (axis, sign) != missing:
                    self._outer_arm(_name(cell), way, self._road() if rng.random() < 0.5 else road)
            if missing is None and rng.random() < 0.08:
                axis, sign = outer[0]
                self._outer_arm(_name(cell), np.roll([sign, 1.2], axis), Road(1, 11.0))

    def _road(self) -> Road:
        lanes = self._rng.choice([1, 2, 3], p=[0.5, 0.38, 0.12])
        return Road(lanes, self._rng.choice([8.3, 13.9, 16.7], p=[0.15, 0.7, 0.15]))

    def _node(self, name: str, place: np.ndarray, **attributes: Any) -> str:
        self._places[name] = place
        self.nodes.append(("node", {"id": name, "x": place[0], "y": place[1], **attributes}))
        return name

    def _edge(self, start: str, end: str, road: Road, priority: int = 2) -> str:
        shape = {"numLanes": road.lanes, "speed": road.speed, "priority": priority}
        self.edges.append(("edge", {"id": f"{start}-{end}", "from": start, "to": end, **shape}))
        return f"{start}-{end}"

    def _approach(self, start: str, signal: str, road: Road) -> str:
        """Its first edge. The last may be short, and may have a lane for turning."""
        way = self._places[start] - self._places[signal]
        length, last = np.linalg.norm(way), _log_uniform(self._rng, 18, 90)
        if last > length - 25 or self._rng.random() < 0.45:
            return self._edge(start, signal, road)
        bend = self._node(f"{start}~{signal}", self._places[signal] + way * last / length)
        self._edge(bend, signal, road._replace(lanes=road.lanes + (self._rng.random() < 0.8)))
        return self._edge(start, bend, road)

    def _block(self, one: str, other: str, road: Road) -> None:
        way = self._places[other] - self._places[one]
        if np.linalg.norm(way) < 160 or self._rng.random() < 0.5:
            self._approach(one, other, road)
            self._approach(other, one, road)
            return
        middle = self._node(f"{one}+{other}", self._places[one] + way * self._rng.uniform(0.3, 0.7))
        for signal in (one, other):
            self._approach(middle, signal, road)
            self._edge(signal, middle, road)
        aside = np.array([way[1], -way[0]]) / np.linalg.norm(way)
        end = self._node(f"{middle}.side", self._places[middle] + 30 * aside)
        self.origins[self._edge(end, middle, Road(1, 8.3), priority=1)] = 0.3
        self.destinations[self._edge(middle, end, Road(1, 8.3), priority=1)] = 0.3

    def _outer_arm(self, signal: str, way: np.ndarray, road: Road) -> None:
        way = way + self._rng.uniform(-0.2, 0.2, 2)
        place = self._places[signal] + way * _log_uniform(self._rng, 80, 350) / np.linalg.norm(way)
        end = self._node(f"{signal}.{len(self.nodes)}", place)
        self.origins[self._approach(end, signal, road)] = road.lanes
        if self._rng.random() < 0.92:  # Otherwise it is a one-way street.
            self.destinations[self._edge(signal, end, road)] = road.lanes


def _convert(folder: Path, rng: np.random.Generator) -> None:
    options = {
        "node-files": "nodes.xml",
        "edge-files": "edges.xml",
        "output-file": "net.xml",
        "xml-validation": "never",
        "no-turnarounds": rng.random() < 0.5,
        "tls.yellow.time": rng.choice([3, 4, 5], p=[0.7, 0.2, 0.1]),
        "tls.allred.time": rng.choice([0, 1, 2], p=[0.7, 0.15, 0.15]),
        # At 0, no left turn is permissive.
        "tls.minor-left.max-speed": 0 if rng.random() < 0.2 else 20,
    }
    words = (word for name, value in options.items() for word in (f"--{name}", str(value)))
    command = [str(netconvert()), *words]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


def _add_split_phases(network: Path, rng: np.random.Generator) -> None:
    """Some signals also get a phase for each arm by itself, as a dual-ring controller has."""
    tree = ElementTree.parse(network)
    for logic in tree.iterfind("tlLogic"):
        if len(logic) > 8 or rng.random() > 0.15:
            continue
        links = tree.iterfind(f"connection[@tl='{logic.get('id')}']")
        arms = {int(each.attrib["linkIndex"]): each.get("from") for each in links}
        to_yellow = str.maketrans("Ggy", "yyr")
        states = [(logic[-1].attrib["state"].translate(to_yellow), 3)]
        for arm in dict.fromkeys(arms.values()):
            state = "".join("G" if arms[link] == arm else "r" for link in range(len(arms)))
            states += [(state, 10), (state.translate(to_yellow), 3)]
        for state, seconds in states[0 if "y" in states[0][0] else 1 :]:
            ElementTree.SubElement(logic, "phase", state=state, duration=str(seconds))
    tree.write(network)


def _vehicle_types(rng: np.random.Generator) -> list[Element]:
    car = {"length": rng.uniform(4.2, 5), "minGap": rng.uniform(1.5, 2.5), "speedDev": 0.1}
    car |= {"sigma": rng.uniform(0.2, 0.6), "tau": rng.uniform(1, 1.3)}
    return [("vType", {"id": "car", **car}), ("vType", {"id": "bus", "vClass": "bus"})]


def _trips(plan: _Plan, rng: np.random.Generator) -> list[Element]:
    """A gravity model with uneven weights, whose rate rises or falls over the episode."""
    origins, destinations = list(plan.origins), list(plan.destinations)
    supply, pull = (
        np.array(list(each.values())) * rng.lognormal(0, 0.6, len(each))
        for each in (plan.origins, plan.destinations)
    )
    weights = np.outer(supply, pull) * rng.gamma(1.5, size=(len(supply), len(pull)))
    weights *= [[x.split("-")[0] != y.split("-")[1] for y in destinations] for x in origins]
    count = round(_log_uniform(rng, *LOADS) * sum(plan.origins.values()) * SECONDS / 3600)
    pairs = rng.choice(weights.size, count, p=weights.ravel() / weights.sum())
    times = np.sort(rng.beta(rng.uniform(1, 1.4), rng.uniform(1, 1.4), count)) * SECONDS
    kinds = rng.choice(["car", "bus"], count, p=[0.98, 0.02])
    entry = {"departLane": "best", "departSpeed": rng.choice(["max", "0"])}
    trips: list[Element] = []
    for number, (pair, time, kind) in enumerate(zip(pairs, times, kinds, strict=True)):
        origin, destination = divmod(pair, len(pull))
        ends = {"from": origins[origin], "to": destinations[destination]}
        trips.append(("trip", {"id": number, "depart": int(time), "type": kind} | ends | entry))
    return trips


def _name(cell: Iterable[int]) -> str:
    return "j" + "_".join(map(str, cell))


def _log_uniform(rng: np.random.Generator, low: float, high: float, count: Any = None) -> Any:
    return np.exp(rng.uniform(np.log(low), np.log(high), count))


def _valued(options: Mapping[str, Any]) -> list[Element]:
    return [(name, {"value": value}) for name, value in options.items()]


def _write(path: Path, tag: str, elements: Iterable[Element]) -> None:
    root = ElementTree.Element(tag)
    for name, attributes in elements:
        ElementTree.SubElement(root, name, {key: str(x) for key, x in attributes.items()})
    ElementTree.ElementTree(root).write(path)
