"""Algorithms by name: ours, those of installed packages, and those of a user's files.

Importing this package imports no JAX.
"""

import importlib
import importlib.metadata
from typing import TYPE_CHECKING, Any

from ma2rl.core.errors import InputError, unknown
from ma2rl.core.user_code import blaming, find_source, import_source

if TYPE_CHECKING:
    from ma2rl.algorithms.base import Algorithm

ENTRY_POINTS = "ma2rl.algorithms"
# Each name's module, which lists it in `ALGORITHMS`.
BUILT_IN = {
    **dict.fromkeys(("ma2rl", "ma2rl-no-de", "ma2rl-no-re", "ma2rl-no-mae"), "variants"),
    **{name: name for name in ("dt2gs", "updet", "asn", "mappo", "ma2cl", "maskma")},
    "pqn-vdn": "pqn",
    **dict.fromkeys(("qmix", "masac"), "off_policy"),
}
# Those with a replay buffer, by the kind of action that they need.
REPLAYS_FOR = {"choice": "qmix", "real": "masac"}

# What this process was given as an object or told where to find, so that its policies load.
_introduced: dict[str, "Algorithm"] = {}


def find_algorithm(source: "str | Algorithm") -> "Algorithm":
    """From a name, `file.py:NAME`, `module:NAME` or the object itself."""
    if not isinstance(source, str):
        return _introduce(source, repr(source))
    place, colon, attribute = (part.strip() for part in source.rpartition(":"))
    if not colon:
        if (found := known_algorithm(source)) is None:
            raise unknown("algorithm", source, (*BUILT_IN, *_introduced, *_installed().names))
        return found
    if (module := find_source(place)) is None:
        raise InputError(f"Python finds no module {place!r}, for the algorithm {attribute}.")
    with blaming(f"The algorithm {source}", "to import", InputError):
        names = vars(import_source(module))
    from ma2rl.algorithms.base import Algorithm

    offered = {key: each for key, each in names.items() if isinstance(each, Algorithm)}
    offered = {each.name: each for each in offered.values()} | offered
    if attribute not in offered and attribute not in names:
        raise InputError(f"In {place}: {unknown('algorithm', attribute, offered)}")
    return _introduce(offered.get(attribute) or names[attribute], source)


def known_algorithm(name: str) -> "Algorithm | None":
    """By its name alone, which never says what to import: only an installed package can."""
    if name in BUILT_IN:
        module = importlib.import_module(f"{__name__}.{BUILT_IN[name]}")
        return next(each for each in module.ALGORITHMS if each.name == name)
    if name not in _introduced and name in (installed := _installed()).names:
        with blaming(f"The installed algorithm {name}", "to import", InputError):
            found = _introduce(installed[name].load(), f"The entry point {name}")
        if found.name != name:
            raise InputError(f"The entry point {name} gives an algorithm named {found.name!r}.")
    return _introduced.get(name)


def _installed() -> importlib.metadata.EntryPoints:
    return importlib.metadata.entry_points(group=ENTRY_POINTS)


def _introduce(found: Any, source: str) -> "Algorithm":
    from ma2rl.algorithms.base import Algorithm

    if not isinstance(found, Algorithm):
        raise InputError(f"{source} is of type {type(found).__name__}, not a ma2rl.Algorithm.")
    if found.name not in BUILT_IN:
        _introduced[found.name] = found
    elif found is not known_algorithm(found.name):
        raise InputError(f"{found.name!r} is the name of a built-in algorithm. Choose another.")
    return found
