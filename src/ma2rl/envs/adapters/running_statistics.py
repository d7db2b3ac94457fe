"""Refusing wrappers that normalise by running statistics, which no policy file holds."""

import inspect
from collections.abc import Iterator
from typing import Any

from ma2rl.core.errors import InputError
from ma2rl.envs.adapters.wrapper import layers

# As Gymnasium, Stable-Baselines3 and the many copies of them name things.
STATISTICS = ("obs_rms", "ob_rms", "return_rms", "ret_rms")
STATISTICS_TYPES = ("RunningMeanStd", "RunningStat", "RunningStats")
OF_REWARDS = ("ret", "rew")
SWITCHES = ("update_running_mean", "training")


def check_fixed_observations(task: str, env: Any) -> None:
    for wrapper, name in _running(env):
        if not _is_of_rewards(name):
            raise InputError(
                f"In {task}, {wrapper} keeps running statistics of observations ({name}). A policy "
                "file does not hold them, so the policy would fail in any other copy of the "
                "environment. Remove the wrapper: ma2rl normalises observations itself. To play a "
                f"policy that was trained with it, restore {name} or gather it again over some "
                "episodes, and then freeze the wrapper with update_running_mean = False."
            )


def check_fixed_rewards(task: str, env: Any) -> None:
    for wrapper, name in _running(env):
        if _is_of_rewards(name):
            raise InputError(
                f"In {task}, {wrapper} keeps running statistics of rewards ({name}), so returns "
                "would be in units that drift, and differ between copies of the environment. "
                "Remove the wrapper: ma2rl normalises returns itself. Or freeze it with "
                "update_running_mean = False."
            )


def _running(env: Any) -> Iterator[tuple[str, str]]:
    """Each wrapper that is not frozen, and the attribute that holds its statistics."""
    for layer in layers(env):
        for name, value in getattr(layer, "__dict__", {}).items():
            named = name.lstrip("_") in STATISTICS and value is not None
            if (named or type(value).__name__ in STATISTICS_TYPES) and not _is_frozen(layer):
                yield type(layer).__name__, name


def _is_frozen(layer: Any) -> bool:
    # A wrapper may pass on the switch of another that is inside it.
    own = (name for name in SWITCHES if inspect.getattr_static(layer, name, None) is not None)
    return any(not getattr(layer, name) for name in own)


def _is_of_rewards(name: str) -> bool:
    return any(word.startswith(OF_REWARDS) for word in name.split("_"))
