"""Wrapping an environment, and finding what others have wrapped."""

import importlib.metadata
from collections.abc import Iterator
from typing import Any


class Wrapper:
    """What it does not change is its environment's."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def __getattr__(self, name: str) -> Any:
        if name == "env" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.env, name)


def layers(env: Any) -> Iterator[Any]:
    """An environment and all that are inside it, under whatever names its wrappers keep them."""
    waiting, found = [env], {id(env)}
    while waiting:
        yield (layer := waiting.pop())
        for value in getattr(layer, "__dict__", {}).values():
            parts = list(value.values()) if isinstance(value, dict) else value
            # Of several environments, as one for each agent, the first stands for all.
            for part in parts[:1] if isinstance(parts, list | tuple) else [value]:
                if id(part) not in found and _is_env(part):
                    found.add(id(part))
                    waiting.append(part)


def package_versions(env: Any) -> tuple[tuple[str, str], ...]:
    """Of the installed packages whose classes an environment is made of, other than ours."""
    modules = {type(layer).__module__.partition(".")[0] for layer in layers(env)} - {"ma2rl"}
    found = (
        each for name in sorted(modules) for each in importlib.metadata.distributions(name=name)
    )
    return tuple({each.name: each.version for each in found}.items())


def _is_env(value: Any) -> bool:
    return isinstance(value, Wrapper) or all(hasattr(type(value), m) for m in ("reset", "step"))
