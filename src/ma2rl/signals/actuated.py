"""SUMO's own actuated control, over the same phases and changes as any other controller has."""

from collections.abc import Collection, Sequence
from pathlib import Path
from xml.etree import ElementTree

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
        logic = _add(root, "tlLogic", id=junction.name, type="actuated", programID="ma2rl-actuated")
        blind = {lane: "NO_DETECTOR" for lane in junction.lanes if lane in failed}
        for key, value in (GAPS | {"inactive-threshold": max_wait} | blind).items():
            _add(logic, "param", key=key, value=value)
        _add_phases(logic, junction, _recalled(junction, failed))
    ElementTree.ElementTree(root).write(path)


def _recalled(junction: Junction, failed: Collection[str]) -> set[int]:
    """The phases that are never skipped, since they serve a crossing or a lane that cannot call."""
    recalled = set()
    for each in junction.movements:
        ranks = [rank(phase.state[each.link]) for phase in junction.program.phases]
        if (each.lane in failed or not each.exit) and max(ranks) >= PERMISSIVE:
            recalled.add(ranks.index(max(ranks)))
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
