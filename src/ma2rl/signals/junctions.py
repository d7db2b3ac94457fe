"""The signals of the loaded network: their programs, movements and neighbours."""

import collections
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ma2rl.core.errors import InputError
from ma2rl.signals.programs import Interval, Program, tour
from ma2rl.signals.simulation import libsumo
from ma2rl.signals.streets import Streets

# SUMO's numbers for the types of program.
STATIC, RAIL_SIGNAL, LEVEL_CROSSING, _, NEMA = range(5)
MOST_NEIGHBOURS, NEIGHBOUR_METRES = 4, 500.0


class Movement(NamedTuple):
    link: int
    """Its place in the signal's state."""
    lane: str
    """Where it waits. For pedestrians, that is the crossing itself."""
    via: str
    exit: str
    """Empty for pedestrians."""
    share: float
    """Of its lane's traffic."""


@dataclass(frozen=True)
class Junction:
    """One signal, which may control several joined intersections."""

    name: str
    program: Program
    movements: tuple[Movement, ...]

    @property
    def lanes(self) -> list[str]:
        return list(dict.fromkeys(each.lane for each in self.movements))


class Neighbour(NamedTuple):
    signal: int
    metres: float
    movements: list[int]
    """Those of its own that lead here."""


def find_junctions(streets: Streets) -> list[Junction]:
    """A signal with one green phase, such as a ramp meter, has no choice and keeps its program."""
    signals, junctions = libsumo().trafficlight, []
    for name in signals.getIDList():
        logics = {each.programID: each for each in signals.getAllProgramLogics(name)}
        logic = logics.get(signals.getProgram(name))
        if logic is None or logic.type in (RAIL_SIGNAL, LEVEL_CROSSING):
            continue
        if logic.type == NEMA:
            raise InputError(
                f"Signal {name} has a NEMA program, whose rings ma2rl cannot read. Give it a "
                "static or actuated one, whose phases show all that may run together."
            )
        movements = tuple(_movements(name, streets))
        program = Program.of(_cycle(logic), {each.link for each in movements if not each.exit})
        if movements and len(program.phases) > 1:
            junctions.append(Junction(name, program, movements))
    return junctions


def stop_lanes(junctions: Sequence[Junction]) -> dict[str, int]:
    """The signal at the end of each lane that has one."""
    return {lane: signal for signal, each in enumerate(junctions) for lane in each.lanes}


def find_neighbours(junctions: Sequence[Junction], streets: Streets) -> list[list[Neighbour]]:
    """For each signal, the nearest of those that send it traffic."""
    stops, feeding = stop_lanes(junctions), collections.defaultdict(list)
    for signal, junction in enumerate(junctions):
        for index, movement in enumerate(junction.movements):
            feeding[movement.exit].append((signal, index))

    def of(own: int) -> list[Neighbour]:
        metres, movements = dict[int, float](), collections.defaultdict(set)
        for lane in filter(streets.lengths.__contains__, junctions[own].lanes):
            for stretch in streets.upstream(lane, NEIGHBOUR_METRES, stops):
                distance = stretch.gap + streets.lengths[stretch.lane]
                for signal, index in feeding[stretch.lane]:
                    if signal != own and distance <= NEIGHBOUR_METRES:
                        metres[signal] = min(distance, metres.get(signal, distance))
                        movements[signal].add(index)
        nearest = sorted(metres, key=metres.__getitem__)[:MOST_NEIGHBOURS]
        return [Neighbour(each, metres[each], sorted(movements[each])) for each in nearest]

    return [of(own) for own in range(len(junctions))]


def _cycle(logic: Any) -> list[Interval]:
    intervals, following = [], []
    for at, phase in enumerate(logic.phases):
        # Without a minimum, a static program gives its duration as both bounds.
        has_least = logic.type != STATIC or phase.minDur < phase.maxDur
        intervals.append(Interval(phase.state, phase.duration, phase.minDur * has_least))
        following.append([x for x in phase.next if x >= 0] or [(at + 1) % len(logic.phases)])
    return [intervals[at] for at in tour(following)]


def _movements(name: str, streets: Streets) -> Iterator[Movement]:
    for link, connections in enumerate(libsumo().trafficlight.getControlledLinks(name)):
        for lane, to, via in connections:
            if lane in streets.lengths:
                if share := streets.onward[lane].get(via or to):
                    yield Movement(link, lane, via, to, share)
            else:  # From a walking area to a crossing, or back.
                yield Movement(link, to if re.search(r"_c\d+_0$", to) else lane, "", "", 1.0)
