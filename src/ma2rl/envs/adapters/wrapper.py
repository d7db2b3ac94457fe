"""Wrapping an environment, and finding what others have wrapped."""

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


def _is_env(value: Any) -> bool:
    return isinstance(value, Wrapper) or all(hasattr(type(value), m) for m in ("reset", "step"))
