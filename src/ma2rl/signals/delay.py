"""Time lost: by signal as an episode goes, for rewards, and by trip when it ends, for scores."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from jaxtyping import Float, Int

from ma2rl.signals.simulation import libsumo


class TimeLost:
    """A vehicle's loss is charged to the signal ahead of it, even before it can enter the network.

    Only training reads this, so it need not be what detectors could measure.
    """

    def __init__(self, signals: int, lanes: Mapping[str, int], owners: Mapping[str, int]) -> None:
        self._signals, self._owners = signals, owners
        self._owner_by_lane = np.array([*(owners.get(lane, 0) for lane in lanes), 0])
        self._edges = {lane.rpartition("_")[0]: owner for lane, owner in owners.items()}
        self._so_far: dict[str, float] = {}
        self._entering: dict[str, int] = {}

    def since_last(
        self, vehicles: Sequence[str], lanes: Int[np.ndarray, " vehicle"], seconds: float
    ) -> Float[np.ndarray, " signal"]:
        vehicle, before, known = libsumo().vehicle, self._so_far, self._entering
        self._so_far = dict(zip(vehicles, map(vehicle.getTimeLoss, vehicles), strict=True))
        losses = [lost - before.get(name, 0.0) for name, lost in self._so_far.items()]
        self._entering = {
            name: known[name] if name in known else self._edges.get(vehicle.getRoute(name)[0], 0)
            for name in libsumo().simulation.getPendingVehicles()
        }
        outside = np.bincount(np.array([*self._entering.values()], int), minlength=self._signals)
        return np.bincount(self._owner_by_lane[lanes], losses, self._signals) + seconds * outside


def trip_scores(trips: Path, seconds: float) -> dict[str, float]:
    """From SUMO's trip output, which has every vehicle that was due. Empty if none was."""
    delays, waits, arrived = [], [], 0
    for _, trip in ElementTree.iterparse(trips):
        # A vehicle that waits for a passenger to call it counts as late since midnight.
        if trip.tag == "tripinfo" and (late := float(trip.attrib["departDelay"])) <= seconds:
            delays.append(float(trip.attrib["timeLoss"]) + late)
            waits.append(float(trip.attrib["waitingTime"]) + late)
            arrived += float(trip.attrib["arrival"]) >= 0 and not trip.get("vaporized")
            trip.clear()
    if not delays:
        return {}
    scores = {"delay": float(np.mean(delays)), "longest_wait": max(waits)}
    return scores | {"throughput": float(arrived), "vehicles": float(len(delays))}
