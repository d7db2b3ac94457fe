"""Train a cooperative team once, and run the same policy on teams of any size.

Each name loads on first use, so importing the package neither imports JAX nor changes it.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ma2rl import nn, spaces
    from ma2rl.algorithms.base import Algorithm
    from ma2rl.algorithms.critics import EntityCritic
    from ma2rl.algorithms.settings import LayerSettings
    from ma2rl.api import evaluate, load, record, train
    from ma2rl.checks import check_algorithm
    from ma2rl.core.errors import InputError, TrainingError
    from ma2rl.core.fields import setting
    from ma2rl.core.images import Image
    from ma2rl.core.network import ActorCritic, Choice, Network, Output
    from ma2rl.core.types import Geometry, Layout, Observation, Outcome, Size, View
    from ma2rl.data.own_play import EpisodeWriter
    from ma2rl.envs import Env
    from ma2rl.envs.adapters.entity_wrapper import EntityWrapper, Rows
    from ma2rl.envs.adapters.team import Team
    from ma2rl.learners.ppo import PPO
    from ma2rl.learners.q_lambda import QLambda
    from ma2rl.play.evaluate import Score
    from ma2rl.store import Policy

__all__ = [
    "PPO",
    "ActorCritic",
    "Algorithm",
    "Choice",
    "EntityCritic",
    "EntityWrapper",
    "Env",
    "EpisodeWriter",
    "Geometry",
    "Image",
    "InputError",
    "LayerSettings",
    "Layout",
    "Network",
    "Observation",
    "Outcome",
    "Output",
    "Policy",
    "QLambda",
    "Rows",
    "Score",
    "Size",
    "Team",
    "TrainingError",
    "View",
    "check_algorithm",
    "evaluate",
    "load",
    "nn",
    "record",
    "setting",
    "spaces",
    "train",
]

_MODULES = {
    "algorithms.base": ("Algorithm",),
    "algorithms.critics": ("EntityCritic",),
    "algorithms.settings": ("LayerSettings",),
    "api": ("evaluate", "load", "record", "train"),
    "checks": ("check_algorithm",),
    "core.errors": ("InputError", "TrainingError"),
    "core.network": ("ActorCritic", "Choice", "Network", "Output"),
    "core.fields": ("setting",),
    "core.images": ("Image",),
    "core.types": ("Geometry", "Layout", "Observation", "Outcome", "Size", "View"),
    "data.own_play": ("EpisodeWriter",),
    "envs": ("Env",),
    "envs.adapters.entity_wrapper": ("EntityWrapper", "Rows"),
    "envs.adapters.team": ("Team",),
    "learners.ppo": ("PPO",),
    "learners.q_lambda": ("QLambda",),
    "play.evaluate": ("Score",),
    "store": ("Policy",),
}

if not TYPE_CHECKING:  # Hidden from type checkers, so that they still report a misspelt name.

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version(__name__)
        if name in ("nn", "spaces"):
            return importlib.import_module(f"{__name__}.{name}")
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
