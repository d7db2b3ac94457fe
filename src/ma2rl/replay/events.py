"""What happens in a game on a grid that its rows do not show: loads, deliveries and collisions."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from ma2rl.envs.tasks import lbf, rware
from ma2rl.play.trace import Trace

Places = Float[np.ndarray, "frame agent row 2"]

# By family, the one way in which an episode ends before its time limit.
EARLY_ENDINGS = {lbf.LAYOUT.family: "all food loaded", rware.LAYOUT.family: "collision"}


@dataclass(frozen=True)
class Event:
    frame: int
    """The first after it."""
    text: str
    place: tuple[float, float]
    agents: list[int]


def find_events(trace: Trace, places: Places) -> list[Event]:
    if trace.board is None or trace.observation.ids is not None:
        return []
    if trace.layout.family == lbf.LAYOUT.family:
        return list(_loads(trace, places))
    return [*_deliveries(trace, places), *_collisions(trace, places)]


def _loads(trace: Trace, places: Places) -> Iterator[Event]:
    exists, load = trace.exists[:, 0], trace.layout.own_actions.index("load")
    for step, row in np.argwhere(exists[:-1] & ~exists[1:]).tolist():
        beside = abs(places[step, :, 0] - places[step, 0, row]).sum(-1) == 1
        agents = np.flatnonzero(beside & (trace.actions[step] == load)).tolist()
        yield Event(step + 1, f"Food loaded by {_named(agents)}", _xy(places[step, 0, row]), agents)


def _deliveries(trace: Trace, places: Places) -> Iterator[Event]:
    assert trace.board is not None
    goals = np.asarray(trace.board.tiles[0]) == 1 + trace.board.tile_names.index("goal")
    own = np.asarray(trace.observation.entities[:, :, 0])
    carrying, wanted = (
        own[..., trace.layout.features.index(x)] > 0 for x in ("carrying", "request_here")
    )
    on_goal = goals[*np.moveaxis(np.asarray(trace.board.stands), -1, 0)]
    for step, agent in np.argwhere(carrying[:-1] & wanted[:-1] & on_goal[1:]).tolist():
        if trace.outcome.reward[step] > 0:
            place = _xy(places[step + 1, agent, 0])
            yield Event(step + 1, f"Shelf delivered by agent {agent}", place, [agent])


def _collisions(trace: Trace, places: Places) -> Iterator[Event]:
    """Robots move in turn, so one also hits a later one in the cell that that is about to leave."""
    before, after = places[-2:, :, 0].tolist()
    pairs = itertools.combinations(range(len(after)), 2) if trace.outcome.terminated[-1] else ()
    for one, other in pairs:
        if after[one] in (after[other], before[other]):
            text = f"Collision of {_named([one, other])}"
            yield Event(len(places) - 1, text, _xy(after[one]), [one, other])


def _named(agents: list[int]) -> str:
    return f"agent{'s' * (len(agents) > 1)} {', '.join(map(str, agents))}"


def _xy(place: Float[np.ndarray, " 2"]) -> tuple[float, float]:
    return float(place[0]), float(place[1])
