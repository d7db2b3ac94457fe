"""Traffic signals in SUMO, as a team. This package imports no JAX, so a model can drive it."""

from ma2rl.signals.city import City, Step
from ma2rl.signals.options import Options
from ma2rl.signals.rows import FEATURES, Table

__all__ = ["FEATURES", "City", "Options", "Step", "Table"]
