"""Noticing, from values alone, that entities change rows between steps."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float

MOST_ROWS = 20_000
# Of a table, so many are looked for in the table before. All would cost the square of its rows.
SOUGHT_ROWS = 64
# Rows count as reordered if their best pairing with the step before leaves at most these shares of
# the distance: of that with each row in its place, and of that with an unrelated step.
SHARE_OF_IN_PLACE, SHARE_OF_CHANCE = 0.75, 0.65

Table = Float[np.ndarray, "row feature"]
"""Without the agent's own row. A row whose values are unknown is NaN."""


@dataclass
class RowOrder:
    """A sample of agents' tables, each with the table that followed it."""

    pairs: list[tuple[Table, Table]] = field(default_factory=list)

    def watch(self, before: Any, after: Any) -> None:
        """Take one agent's tables from two observations in a row. Agents take turns."""
        living = np.flatnonzero(before.alive & after.alive)
        if len(living) and len(self.pairs) * before.present.shape[1] < MOST_ROWS:
            agent = living[len(self.pairs) % len(living)]
            self.pairs.append((_table(before, agent), _table(after, agent)))

    def changes(self) -> bool:
        """Whether rows follow on from the step before far better in another order than in theirs.

        Rows that are drawn afresh at each step would too, but they fit any other step as well.
        """
        tables = np.array(self.pairs)
        known = tables[np.isfinite(tables).all(-1)] if self.pairs else []
        if not len(known):
            return False
        spread = np.std(known, axis=0)
        before, after = np.moveaxis(tables / np.where(spread > 0, spread, 1), 1, 0)
        unrelated = np.roll(before, len(before) // 2, axis=0)
        after = np.where(np.isfinite(before), after, np.nan)[:, :SOUGHT_ROWS]
        in_place = np.nansum(np.linalg.norm(after - before[:, :SOUGHT_ROWS], axis=-1))
        paired = sum(map(_least_distance, before, after))
        by_chance = sum(map(_least_distance, unrelated, after))
        return bool(paired < SHARE_OF_IN_PLACE * in_place and paired <= SHARE_OF_CHANCE * by_chance)


def _table(seen: Any, agent: int) -> Table:
    rows = seen.entities[agent].astype(float)
    known = seen.present[agent] & rows.any(-1) & np.isfinite(rows).all(-1)
    return np.where(known[:, None], rows, np.nan)[1:]


def _least_distance(one: Table, other: Table) -> float:
    """Summed over the best pairing of their known rows."""
    # Imported late: SciPy is slow to load, and every worker loads this module.
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist

    costs = cdist(*(table[np.isfinite(table).all(-1)] for table in (one, other)))
    return float(costs[linear_sum_assignment(costs)].sum())
