"""The words that the page, the GIF and the command share."""

import numpy as np
from jaxtyping import Float

from ma2rl.core.spaces import Space, decode
from ma2rl.core.trees import by_name


def ending(won: bool | None, truncated: bool, early: str | None = None) -> str | None:
    """None where the task has no wins, nor a name for its `early` end."""
    if won is None:
        return early and ("out of time" if truncated else early)
    return "won" if won else "out of time" if truncated else "lost"


def actions(space: Space, codes: Float[np.ndarray, "step agent code"]) -> list[list[str]]:
    """Each agent's action as the task got it, with a line for each of its parts."""

    def text(code: np.ndarray) -> str:
        return "\n".join(
            f"{name}: " * bool(name)
            + ", ".join(
                f"{value:.3g}" if part.dtype.kind == "f" else str(value) for value in part.ravel()
            )
            for name, part in by_name(decode(space, code)).items()
        )

    return [[text(code) for code in step] for step in codes]
