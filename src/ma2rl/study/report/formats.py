"""Numbers as a report writes them."""

import math

from ma2rl.study.report.document import Cell
from ma2rl.study.report.statistics import Estimate

ABSENT = Cell("–")


def steps_text(steps: float) -> str:
    rounded = float(f"{steps:.3g}")
    for unit, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if rounded >= size:
            return f"{rounded / size:g}{unit}"
    return f"{rounded:.0f}"


def score_format(metric: str, size: float) -> str:
    """A format specification for scores of about this size."""
    if metric == "win_rate":
        return ".1%"
    digits = math.floor(math.log10(abs(size))) + 1 if size else 1
    return f"z.{min(max(4 - digits, 0), 6)}f"


def estimate_cell(estimate: Estimate, form: str) -> Cell:
    if estimate.interval is None:
        return Cell(f"{estimate.value:{form}}")
    low, high = estimate.interval
    return Cell(f"{estimate.value:{form}}", f"[{low:{form}}, {high:{form}}]")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
