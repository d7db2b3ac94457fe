"""Who died when. A task does not say, so it is read from who is in the tables."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from ma2rl.play.trace import Trace
from ma2rl.replay.identities import NOBODY


@dataclass(frozen=True)
class Death:
    frame: int
    """The first without it."""
    number: int
    """That of the agent or of the target."""
    kind: int | None
    """A target's kind, or None for an agent."""


def agent_deaths(alive: Bool[np.ndarray, "frame agent"]) -> list[Death]:
    gone = np.argwhere(alive[:-1] & ~alive[1:]).tolist()
    return [Death(step + 1, agent, None) for step, agent in gone]


def target_deaths(
    trace: Trace,
    kind: Int[np.ndarray, "frame agent row"],
    agent_in_row: Int[np.ndarray, "frame agent row"],
    health: Float[np.ndarray, "frame agent row"] | None,
) -> list[Death]:
    """Empty where hidden rows are zeros, since a target that vanishes may only be out of sight.

    So it is where targets were cut from the tables.
    """
    target_rows, beyond = np.asarray(trace.observation.target_rows), trace.observation.beyond
    if beyond is not None and beyond.any():
        return []

    def of_targets(rows: np.ndarray) -> np.ndarray:
        return np.take_along_axis(rows, target_rows, axis=2)

    # A healer's targets are its own team, so it tells nothing of the others'. Row 0 proves
    # nothing, since spare actions point there.
    heals = ((of_targets(agent_in_row) != NOBODY) & (target_rows > 0)).any((0, 2))
    witnesses = (np.asarray(trace.observation.alive) & ~heals)[..., None]
    listed = of_targets(trace.exists if health is None else trace.exists & (health > 0)) & witnesses
    there = listed.any(1)

    hidden_are_listed = (trace.exists & ~np.asarray(trace.observation.visible)).any()
    tables_differ = (witnesses & there[:, None] & ~listed).any()
    some_appear = (there[1:] & ~there[:-1]).any()
    if not hidden_are_listed and (tables_differ or some_appear):
        return []

    gone = np.argwhere(there[:-1] & ~there[1:] & witnesses[1:].any(1)).tolist()
    kinds = np.where(listed, of_targets(kind), 0).max(1)
    return [Death(step + 1, target, int(kinds[step, target])) for step, target in gone]
