"""A signal's program, read as green phases and the safe changes between any two of them.

A state has a letter for each link, which is one movement's light. The letters are SUMO's.
"""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

MIN_GREEN = 5.0
# For a link to which the program gives no yellow.
YELLOW = 3.0
# A crossing's time to clear may run on through a phase, of which only so much counts.
LONGEST_WALK = 20.0
RED, STOP_FIRST, PERMISSIVE, PROTECTED = range(4)
RANKS = {"s": STOP_FIRST, "g": PERMISSIVE, "o": PERMISSIVE, "G": PROTECTED, "O": PROTECTED}


class Interval(NamedTuple):
    state: str
    seconds: float
    least: float = 0.0
    """Its minimum, where the program gives one."""


@dataclass(frozen=True)
class Program:
    phases: tuple[Interval, ...]
    yellow: tuple[float, ...]
    """By link."""
    clearance: tuple[float, ...]
    """By link: the red time between its end and the next phase."""
    crossings: frozenset[int]

    @staticmethod
    def of(intervals: Sequence[Interval], crossings: Collection[int] = ()) -> "Program":
        """From one cycle. `crossings` are the pedestrians' links, which have no yellow."""
        cycle = _merged(intervals)
        is_phase = [_is_phase(cycle, at, crossings) for at in range(len(cycle))]
        phases = {each.state: each for each in itertools.compress(cycle, is_phase)}
        yellows, clearances = [], []
        for link in range(len(cycle[0].state)):
            serving = [each for each in cycle if rank(each.state[link]) >= PERMISSIVE]
            if serving and all(rank(state[link]) < PERMISSIVE for state in phases):
                # It is green only while others change, and must not wait for ever.
                state = serving[0].state.translate(str.maketrans("yYu", "rrr"))
                phases[state] = serving[0]._replace(state=state)
            yellow, clearance = _ending(cycle, is_phase, link)
            if link in crossings:
                clearance = max(clearance, min(_until_others_start(cycle, link), LONGEST_WALK))
            yellows.append(yellow or (0.0 if link in crossings else YELLOW))
            clearances.append(clearance)
        kept = (
            each._replace(least=max([MIN_GREEN, *(x.least for x in cycle if x.state == state)]))
            for state, each in phases.items()
        )
        return Program(tuple(kept), tuple(yellows), tuple(clearances), frozenset(crossings))

    def change(self, old: int, new: int) -> list[Interval]:
        """What shows between two phases. It may be a change that the cycle never makes.

        So all vehicles that must stop get their yellow together, and then the longest red of any.
        """
        before, after = self.phases[old].state, self.phases[new].state
        ending = [link for link in range(len(before)) if _ends(before[link], after[link])]
        driven = [link for link in ending if link not in self.crossings]
        longest = sum(max((x[k] for k in driven), default=0) for x in (self.yellow, self.clearance))
        # In seconds before the new phase.
        yellow = {link: self.yellow[link] + self.clearance[link] for link in ending}
        yellow |= dict.fromkeys(driven, longest)
        red = {link: yellow[link] - self.yellow[link] for link in ending}

        def letter(link: int, left: float) -> str:
            if link not in red:
                return min(before[link], after[link], key=rank)
            return "r" if left <= red[link] else "y" if left <= yellow[link] else before[link]

        times = sorted({0.0, *red.values(), *yellow.values()}, reverse=True)
        return [
            Interval("".join(letter(link, left) for link in range(len(before))), left - later)
            for left, later in itertools.pairwise(times)
        ]


def tour(following: Sequence[Sequence[int]]) -> list[int]:
    """A cycle from interval 0 that takes every way on, for a program that branches or jumps."""
    untaken = {(at, to) for at, ways in enumerate(following) for to in ways}

    def nearest(start: int, wanted: Collection[tuple[int, int]]) -> list[int]:
        paths, reached = [[start]], {start}
        for path in paths:  # Breadth first
            for to in following[path[-1]]:
                if (path[-1], to) in wanted:
                    return [*path[1:], to]
                paths += [] if to in reached else [[*path, to]]
                reached.add(to)
        return []

    walk, closing = [0], {way for way in untaken if way[1] == 0}
    while further := nearest(walk[-1], untaken):
        walk += further
        untaken -= set(itertools.pairwise(walk))
    walk += nearest(walk[-1], closing) if walk[-1] else []
    return walk if walk[-1] else walk[:-1]


def rank(letter: str) -> int:
    return RANKS.get(letter, RED)


def _ends(before: str, after: str) -> bool:
    return rank(before) >= PERMISSIVE and rank(after) < rank(before)


def _until_others_start(cycle: Sequence[Interval], link: int) -> float:
    """The longest time from the end of the link's green until a red light turns green."""

    def starts(at: int) -> bool:
        pairs = zip(cycle[at - 1].state, cycle[at].state, strict=True)
        return any(rank(before) < PERMISSIVE <= rank(after) for before, after in pairs)

    longest = 0.0
    for at in range(len(cycle)):
        if _ends(cycle[at - 1].state[link], cycle[at].state[link]):
            waiting = itertools.takewhile(lambda x: not starts(x), _from(at, len(cycle)))
            longest = max(longest, sum(cycle[x].seconds for x in waiting))
    return longest


def _from(first: int, count: int) -> list[int]:
    return [*range(first, count), *range(first)]


def _merged(intervals: Sequence[Interval]) -> list[Interval]:
    runs = (list(run) for _, run in itertools.groupby(intervals, lambda each: each.state))
    return [
        Interval(run[0].state, sum(x.seconds for x in run), sum(x.least for x in run))
        for run in runs
    ]


def _is_phase(cycle: Sequence[Interval], at: int, crossings: Collection[int]) -> bool:
    """Otherwise it is a part of a change: a yellow, an all-red, or a time to leave a crossing."""
    before, now, after = (cycle[(at + step) % len(cycle)].state for step in (-1, 0, 1))
    if set(now) & set("yYu") or max(map(rank, now)) < PERMISSIVE:
        return False
    changed = [link for link in range(len(now)) if now[link] != before[link]]
    starts = any(rank(now[link]) > max(rank(before[link]), STOP_FIRST) for link in changed)
    if changed and not starts and all(link in crossings for link in changed):
        return False
    leads_into_next = not any(map(_ends, now, after))
    return not leads_into_next or (starts and cycle[at].seconds >= MIN_GREEN)


def _ending(cycle: Sequence[Interval], is_phase: Sequence[bool], link: int) -> tuple[float, float]:
    """The longest yellow, and the longest red before a phase, that follow the link's greens."""
    yellow = clearance = 0.0
    for at in range(len(cycle)):
        if _ends(cycle[at - 1].state[link], cycle[at].state[link]):
            later = _from(at, len(cycle))
            change = [cycle[x] for x in itertools.takewhile(lambda x: not is_phase[x], later)]
            yellow = max(yellow, sum(x.seconds for x in change if x.state[link] in "yY"))
            clearance = max(clearance, sum(x.seconds for x in change if x.state[link] in "rus"))
    return yellow, clearance
