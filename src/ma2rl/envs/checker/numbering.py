"""Noticing, from their offsets, that agents mean different entities by one id or one row."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from ma2rl.core.types import NO_ID, Layout

# Two agents' offsets to the same entities differ by one shift. Their tables do not fit if an entity
# is off by this share of the entities' spread, which is far more than a sensor's noise.
TOLERANCE = 0.3
# Agents disagree if more than this share of the tables compared do not fit.
MOST_UNFIT = 0.25


@dataclass
class Numbering:
    layout: Layout
    watched: int = 0
    compared: int = 0
    unfit: int = 0
    nameless: bool = False
    """Whether an agent's own row had no id of its own."""

    def watch(self, seen: Any) -> None:
        """Compare two agents' tables. Agents take turns."""
        living = np.flatnonzero(seen.alive)
        if self.layout.geometry is None or len(living) < 2:
            return
        pair = living[(self.watched + np.arange(2)) % len(living)]
        (ids, ours), (other_ids, theirs) = (self._known(seen, agent) for agent in pair)
        self.watched += 1
        self.nameless |= bool(ids[0] in (NO_ID, other_ids[0]))
        common, *places = np.intersect1d(ids, other_ids, return_indices=True)
        ours, theirs = (
            x[at[common != NO_ID]] for x, at in zip((ours, theirs), places, strict=True)
        )
        if len(ours) > 1:
            misfit, spread = (np.linalg.norm(x - x.mean(0), axis=-1) for x in (ours - theirs, ours))
            self.compared += 1
            self.unfit += bool(misfit.max() > TOLERANCE * spread.mean())

    def differs(self) -> bool | None:
        """None if agents never knew two entities in common."""
        if self.watched and not (self.compared or self.nameless):
            return None
        return self.nameless or self.unfit > MOST_UNFIT * self.compared

    def _known(
        self, seen: Any, agent: int
    ) -> tuple[Int[np.ndarray, " row"], Float[np.ndarray, "row 2"]]:
        assert self.layout.geometry is not None
        rows, row = seen.entities[agent].astype(float), np.arange(seen.visible.shape[1])
        ids = (
            np.where(row == 0, agent, row - (row <= agent)) if seen.ids is None else seen.ids[agent]
        )
        known = seen.present[agent] & (seen.visible[agent] | rows.any(-1))
        known &= np.isfinite(rows).all(-1)
        return ids[known], rows[known][:, self.layout.columns(self.layout.geometry.offset)]
