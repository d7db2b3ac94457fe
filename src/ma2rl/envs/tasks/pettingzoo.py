"""`pettingzoo:ID`: whatever is registered with PettingZoo."""

import contextlib
import importlib
from typing import Any

from ma2rl.core.errors import InputError, import_extra
from ma2rl.envs.base import Family

PACKAGES = {"mpe": "mpe2"}


def _make(name: str, /, **options: Any) -> Any:
    pettingzoo = import_extra("pettingzoo", extra="pettingzoo", needed_for="A pettingzoo: task")
    if name == "make":  # As for any module:factory
        return pettingzoo.make(**options)
    package, _, name = name.rpartition(":")  # As in Gymnasium, it registers as it loads.
    if package := package or PACKAGES.get(name.partition("/")[0], ""):
        importlib.import_module(package)
    if "pistonball" in name:  # Without a render mode, its observations lack the ball.
        options.setdefault("render_mode", "rgb_array")
    errors = importlib.import_module("pettingzoo.env_registry.exceptions")
    try:
        with contextlib.suppress(errors.NameNotFound, errors.NamespaceNotFound):
            made = pettingzoo.make("parallel", name, **options)
            # PettingZoo's own conversion draws each observation twice, and ours once.
            return made.aec_env if type(made).__name__ == "aec_to_parallel_wrapper" else made
        return pettingzoo.make("aec", name, **options)
    except errors.PettingZooRegistryError as error:
        raise InputError(f"PettingZoo cannot make {name!r}: {error}") from error


FAMILY = Family(
    "pettingzoo",
    _make,
    examples={"pettingzoo:sisl/pursuit": "a PettingZoo id (needs the pettingzoo extra)"},
    foreign="hosted",
)
