"""The lanes of the loaded network as a graph, and the stretches of it that a detector covers."""

import collections
import heapq
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ma2rl.signals.simulation import libsumo

# No detector knows where a vehicle will turn, so each way gets this share, by SUMO's direction.
TURN_WEIGHTS = {"s": 3.0, "L": 2.0, "R": 2.0, "l": 1.0, "r": 1.0}
U_TURN_WEIGHT = 0.1
LEAST_SHARE = 0.05


class Stretch(NamedTuple):
    lane: str
    gap: float
    """The metres between it and the signal."""
    share: float
    """Of its vehicles that are taken to pass the detector's own lane."""


class Streets:
    def __init__(self) -> None:
        lanes = libsumo().lane
        self.lengths: dict[str, float] = {
            lane: lanes.getLength(lane)
            for lane in lanes.getIDList()
            if lanes.getAllowed(lane) != ("pedestrian",)
        }
        self.onward: dict[str, dict[str, float]] = {}
        """By lane, the share of its vehicles that goes on to each next one."""
        self.back: dict[str, dict[str, float]] = collections.defaultdict(dict)
        for lane in self.lengths:
            weights = {
                via or to: TURN_WEIGHTS.get(direction, U_TURN_WEIGHT)
                for to, _, _, _, via, _, direction, _ in lanes.getLinks(lane)
                if (via or to) in self.lengths
            }
            self.onward[lane] = {to: x / sum(weights.values()) for to, x in weights.items()}
            for to, share in self.onward[lane].items():
                self.back[to][lane] = share

    def upstream(self, lane: str, reach: float, stops: Mapping[str, int]) -> Iterator[Stretch]:
        """A lane at a stop line may be a metre long, so a detector goes on to those that feed it.

        It ends at the `stops`, which are the lanes at signals.
        """
        waiting = [Stretch(lane, 0.0, 1.0)]
        while waiting:
            yield (each := waiting.pop())
            if (gap := each.gap + self.lengths[each.lane]) < reach:
                feeders = (x for x in self.back[each.lane].items() if x[0] not in stops)
                further = (Stretch(other, gap, each.share * share) for other, share in feeders)
                waiting += [x for x in further if x.share >= LEAST_SHARE]

    def downstream(self, lane: str, reach: float, stops: Mapping[str, int]) -> Iterator[Stretch]:
        waiting = [Stretch(lane, 0.0, 1.0)]
        while waiting:
            yield (each := waiting.pop())
            if (gap := each.gap + self.lengths[each.lane]) < reach and each.lane not in stops:
                ways = self.onward[each.lane].items()
                further = (Stretch(other, gap, each.share * share) for other, share in ways)
                waiting += [x for x in further if x.share >= LEAST_SHARE]

    def nearest_signals(self, own: Mapping[str, int]) -> dict[str, int]:
        """By lane, the nearest signal ahead, or else behind. `own` has each signal's lanes."""
        found = dict(own)
        for ways in (self.back, self.onward):
            waiting = sorted((0.0, lane) for lane in found)
            while waiting:  # Dijkstra's algorithm, from all of them at once.
                metres, lane = heapq.heappop(waiting)
                for other in ways.get(lane, ()):
                    if other not in found:
                        found[other] = found[lane]
                        heapq.heappush(waiting, (metres + self.lengths[other], other))
        return found
