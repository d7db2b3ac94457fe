"""SUMO's own actuated control, over the same phases and changes as any other controller has."""

from collections.abc import Collection, Sequence
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from ma2rl.signals.junctions import Junction
from ma2rl.signals.programs import PERMISSIVE, rank

MAX_GREEN = 50
# Seconds: the gap in traffic that ends a green, and how far ahead of the stop line it is measured.
GAPS = {"max-gap": 2, "detector-gap": 1.5}


def write_actuated(
    path: Path, junctions: Sequence[Junction], failed: Collection[str], max_wait: float
) -> None:
    """As an additional file. `failed` are the lanes without a detector."""
    root = ElementTree.Element("additional")
    for junction in junctions:
        # No timetable of programs (WAUT) replaces one of this name.
        logic = _add(root, "tlLogic", id=junction.name, type="actuated", programID="online")
        blind = {lane: "NO_DETECTOR" for lane in junction.lanes if lane in failed}
        for key, value in (GAPS | {"inactive-threshold": max_wait} | blind).items():
            _add(logic, "param", key=key, value=value)
        _add_phases(logic, junction, _recalled(junction, failed))
    ElementTree.ElementTree(root).write(path)


def _recalled(junction: Junction, failed: Collection[str]) -> set[int]:
    """The phases that are never skipped, since they serve a movement that cannot call them."""
    movements, phases = junction.movements, junction.program.phases
    ranks = np.array([[rank(phase.state[x.link]) for phase in phases] for x in movements])
    recalled = set()
    for movement, own in zip(movements, ranks, strict=True):
        # SUMO reads a lane's detector only in a phase in which all of that lane may go.
        sharing = ranks[[each.lane == movement.lane for each in movements]]
        calls = ((sharing >= PERMISSIVE).all(0) & (own >= PERMISSIVE)).any()
        if own.max() >= PERMISSIVE and not (
            calls and movement.exit and movement.lane not in failed
        ):
            recalled.add(int(own.argmax()))
    return recalled


def _add_phases(logic: ElementTree.Element, junction: Junction, recalled: Collection[int]) -> None:
    """The greens come first. Each lists the changes that may follow, and SUMO picks by demand."""
    program, count = junction.program, len(junction.program.phases)
    greens = [
        _add(
            logic, "phase", state=state, duration=least, minDur=least, maxDur=max(MAX_GREEN, least)
        )
        for state, _, least in program.phases
    ]
    added = count
    for old, green in enumerate(greens):
        following = []
        for new in ((old + step) % count for step in range(1, count)):
            change = program.change(old, new)
            numbers = [*range(added, added := added + len(change)), new]
            following.append(numbers[0])
            for (state, seconds, _), after in zip(change, numbers[1:], strict=True):
                _add(logic, "phase", state=state, duration=seconds, next=after)
            if new in recalled:
                break
        green.set("next", " ".join(map(str, following)))


def _add(parent: ElementTree.Element, tag: str, **attributes: object) -> ElementTree.Element:
    return ElementTree.SubElement(parent, tag, {name: str(x) for name, x in attributes.items()})
