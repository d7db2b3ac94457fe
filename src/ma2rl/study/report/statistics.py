"""Statistics over seeds, as Agarwal et al. (2021) and their library rliable define them.

A stratum holds one task's scores, with seeds on the last axis.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

Stratum = Float[np.ndarray, "*batch seed"]
Statistic = Callable[[Sequence[Stratum]], Float[np.ndarray, "*batch"]]

DRAWS = 50_000
FEW_DRAWS = 2_000  # For what is estimated many times over: points of curves, pairs of algorithms.
DRAWS_PER_BATCH = 2_000


@dataclass(frozen=True)
class Estimate:
    value: Float[np.ndarray, "*batch"]
    interval: Float[np.ndarray, "2 *batch"] | None
    """The bounds of a 95% interval. None where a task has one seed, whose spread is unknown."""


def iqm(strata: Sequence[Stratum], draws: int = DRAWS) -> Estimate:
    """The mean of the middle half of all scores, which must be on one scale."""

    def statistic(strata: Sequence[Stratum]) -> np.ndarray:
        ordered = np.sort(np.concatenate(strata, axis=-1), axis=-1)
        count = ordered.shape[-1]
        return ordered[..., count // 4 : count - count // 4].mean(axis=-1)

    return _bootstrap(statistic, strata, draws)


def probability_of_improvement(first: Sequence[Stratum], second: Sequence[Stratum]) -> Estimate:
    """How often a run of `first` beats a run of `second` on the same task. A tie counts half."""

    def statistic(strata: Sequence[Stratum]) -> np.ndarray:
        leads = [
            np.sign(ours[..., :, None] - theirs[..., None, :]).mean(axis=(-2, -1))
            for ours, theirs in zip(strata[: len(first)], strata[len(first) :], strict=True)
        ]
        return (1 + np.mean(leads, axis=0)) / 2

    return _bootstrap(statistic, [*first, *second], FEW_DRAWS)


def _bootstrap(statistic: Statistic, strata: Sequence[Stratum], draws: int) -> Estimate:
    """A percentile interval from redrawing each stratum's seeds. The same scores give the same."""
    value = statistic(strata)
    if any(stratum.shape[-1] < 2 for stratum in strata):
        return Estimate(value, None)
    generator = np.random.default_rng(0)

    def redraw(stratum: Stratum) -> Float[np.ndarray, "*batch draw seed"]:
        seeds = stratum.shape[-1]
        return stratum[..., generator.integers(seeds, size=(DRAWS_PER_BATCH, seeds))]

    batches = [statistic(list(map(redraw, strata))) for _ in range(0, draws, DRAWS_PER_BATCH)]
    return Estimate(value, np.percentile(np.concatenate(batches, axis=-1), [2.5, 97.5], axis=-1))
