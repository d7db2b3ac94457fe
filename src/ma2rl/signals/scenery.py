"""What a replay draws. Places are in metres, with y to the north."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ma2rl.signals.detectors import HALTING_SPEED
from ma2rl.signals.junctions import Junction, Movement
from ma2rl.signals.simulation import libsumo
from ma2rl.signals.streets import Streets

LAMP_METRES = 2.5

Line = Float[np.ndarray, "point 2"]


class Light(NamedTuple):
    """Of one movement."""

    way: Line
    """Through the junction, or along a crossing."""
    lamp: Float[np.ndarray, " 2"]
    """Just past the stop line, where no waiting vehicle covers it."""
    signal: int
    link: int
    failed: bool
    """Whether its lane's detector has."""


class Scenery(NamedTuple):
    lanes: list[Line]
    lights: list[Light]
    signals: list[str]

    @staticmethod
    def of(streets: Streets, junctions: Sequence[Junction], failed: set[str]) -> "Scenery":
        def shape(lane: str) -> Line:
            return np.array(libsumo().lane.getShape(lane))[:, :2]

        def placed(movement: Movement) -> tuple[Line, np.ndarray]:
            lane = shape(movement.lane)
            if not movement.exit:
                return lane, lane.mean(0)
            via = [shape(movement.via)] if movement.via else []
            ahead = (lane[-1] - lane[-2]) / max(math.dist(*lane[-2:]), 1e-6)
            way = np.vstack([lane[-1:], *via, shape(movement.exit)[:1]])
            return way, lane[-1] + LAMP_METRES * ahead

        lights = [
            Light(*placed(each), signal, each.link, each.lane in failed)
            for signal, junction in enumerate(junctions)
            for each in junction.movements
        ]
        return Scenery(list(map(shape, streets.lengths)), lights, [x.name for x in junctions])


class Snapshot(NamedTuple):
    scenery: Scenery
    seconds: float
    """Since the episode began."""
    states: list[str]
    """What each signal shows."""
    vehicles: Float[np.ndarray, "vehicle 2"]
    halted: Bool[np.ndarray, " vehicle"]
    outside: int
    """The vehicles that are due, and have no room to enter."""

    @staticmethod
    def now(scenery: Scenery, seconds: float) -> "Snapshot":
        sumo = libsumo()
        names = sumo.vehicle.getIDList()
        return Snapshot(
            scenery,
            seconds,
            list(map(sumo.trafficlight.getRedYellowGreenState, scenery.signals)),
            np.array([*map(sumo.vehicle.getPosition, names)], np.float32).reshape(-1, 2),
            np.array([*map(sumo.vehicle.getSpeed, names)]) < HALTING_SPEED,
            len(sumo.simulation.getPendingVehicles()),
        )
