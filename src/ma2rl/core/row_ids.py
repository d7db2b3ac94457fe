"""What makes ids of rows valid."""

from typing import Any

import numpy as np
from jaxtyping import Bool

from ma2rl.core.types import ID_LIMIT, NO_ID

IDS_FIX = (
    f"give each entity its own whole number from 0 to {ID_LIMIT - 1:,}, "
    f"or {NO_ID} where it is not known."
)


def id_fault(ids: Any, counts: Bool[np.ndarray, "*agent row"]) -> tuple[int, str] | None:
    """The first agent whose ids are amiss, and how. Row 0's id is never read."""
    ids, counts = (each.reshape(-1, each.shape[-1])[:, 1:] for each in (ids, counts))
    for agent, row in np.argwhere(counts & ~_is_id(ids))[:1]:
        return agent, f"ids holds {ids[agent, row]:.10g}, in row {row + 1}."
    ordered = np.sort(np.where(counts, ids, NO_ID))
    repeated = (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] != NO_ID)
    for agent, place in np.argwhere(repeated)[:1]:
        return agent, f"two rows have the id {int(ordered[agent, place])}."
    return None


def as_ids(numbers: np.ndarray) -> np.ndarray:
    """Padding may hold anything."""
    return np.where(_is_id(numbers), numbers, NO_ID).astype(np.int32)


def _is_id(numbers: np.ndarray) -> np.ndarray:
    return np.asarray((numbers >= NO_ID) & (numbers < ID_LIMIT) & (numbers == numbers.round()))
