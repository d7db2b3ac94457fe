"""What detectors measure: how many vehicles stand on a lane, and how soon the others will come."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ma2rl.signals.simulation import libsumo
from ma2rl.signals.streets import Streets

COUNTS = ("halted", "due_5", "due_10", "due_20", "due_later")
DUE_SECONDS = (5, 10, 20)
HALTING_SPEED = 1.0
# A vehicle that is slower than this is taken to be starting from a queue.
STARTING_SPEED = 5.0
# A vehicle that stands this near the stop line calls for green. As near past it, it blocks.
NEAR_METRES = 20.0


class Traffic(NamedTuple):
    """The vehicles in the network, and the pedestrians who wait at a crossing."""

    lane: Int[np.ndarray, " user"]
    position: Float[np.ndarray, " user"]
    speed: Float[np.ndarray, " user"]

    @staticmethod
    def now(lanes: Mapping[str, int], vehicles: Sequence[str]) -> "Traffic":
        """Whoever is on none of the `lanes`, as a parked car is, gets the number after theirs."""
        vehicle, person = libsumo().vehicle, libsumo().person
        standing = (each for each in person.getIDList() if person.getSpeed(each) < 0.1)
        waiting = [f"{x}_0" for x in map(person.getNextEdge, standing) if x.startswith(":")]
        names, zeros = [*map(vehicle.getLaneID, vehicles), *waiting], [0.0] * len(waiting)
        return Traffic(
            np.array([lanes.get(name, len(lanes)) for name in names], int),
            np.array([*map(vehicle.getLanePosition, vehicles), *zeros]),
            np.array([*map(vehicle.getSpeed, vehicles), *zeros]),
        )


class Readings(NamedTuple):
    counts: Float[np.ndarray, "*detector count"]
    near: Float[np.ndarray, "*detector"]
    """The vehicles that stand by the signal."""


class Detectors:
    """One for each of the `approaches` to a signal, and then one for each of the `exits`."""

    def __init__(
        self,
        streets: Streets,
        lanes: Mapping[str, int],
        approaches: Mapping[str, int],
        exits: Sequence[str],
        reach: float,
    ) -> None:
        # On a stretch, a vehicle is `start + sign * position` metres from the signal.
        entries: list[tuple[int, int, float, float, float]] = []
        for detector, own in enumerate(approaches):
            if own not in streets.lengths:  # A crossing's push button.
                entries.append((lanes[own], detector, 0.0, 0.0, 1.0))
                continue
            for lane, gap, share in streets.upstream(own, reach, approaches):
                entries.append((lanes[lane], detector, gap + streets.lengths[lane], -1.0, share))
        for detector, own in enumerate(exits, len(approaches)):
            for lane, gap, share in streets.downstream(own, reach, approaches):
                entries.append((lanes[lane], detector, gap, 1.0, share))
        on_lane, *columns = map(np.array, zip(*sorted(entries), strict=True))
        self._detector, self._start, self._sign, self._share = columns
        self._first = np.searchsorted(on_lane, np.arange(len(lanes) + 2))
        self._reach, self.count = reach, len(approaches) + len(exits)

    def read(self, traffic: Traffic) -> Readings:
        # Each road user is paired with every stretch that covers its lane.
        first, stretches = self._first[traffic.lane], np.diff(self._first)[traffic.lane]
        user = np.repeat(np.arange(len(first)), stretches)
        entry = np.arange(len(user)) + np.repeat(first - stretches.cumsum() + stretches, stretches)
        metres = self._start[entry] + self._sign[entry] * traffic.position[user]
        detector, share = self._detector[entry], self._share[entry] * (metres <= self._reach)
        halted = (speed := traffic.speed[user]) < HALTING_SPEED
        due = np.searchsorted(DUE_SECONDS, metres / np.maximum(speed, STARTING_SPEED))
        cell = detector * len(COUNTS) + np.where(halted, 0, 1 + due)
        counts = np.bincount(cell, share, self.count * len(COUNTS)).reshape(self.count, -1)
        near = np.bincount(detector, share * (halted & (metres < NEAR_METRES)), self.count)
        return Readings(counts, near)
