"""A user's own `function(agent, observation)`, as an opponent or as the team's policy."""

import contextlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ma2rl.core.user_code import find_function, find_source

BotFunction = Callable[[Any, Any], Any]

# These begin the names of other kinds of policy.
RESERVED = ("pretrained", "scripted")


@dataclass(frozen=True)
class Bot:
    """Any process can find it again."""

    source: Path | str | BotFunction
    """A file, a module's name, or the function itself."""
    name: str

    @staticmethod
    def named(text: str) -> "Bot | None":
        """From `file.py:function` or `module:function`. None for any other text."""
        place, _, function = text.rpartition(":")
        own_code = place and function.isidentifier() and place not in RESERVED
        source = find_source(place) if own_code else None
        return Bot(source, function) if source else None

    def fingerprint(self) -> bytes:
        """Its name and, where that can be read, its source code."""
        with contextlib.suppress(OSError, TypeError):
            return f"{self.name} {inspect.getsource(self.find())}".encode()
        return self.name.encode()

    def find(self) -> BotFunction:
        if callable(self.source):
            return self.source
        return find_function(self.source, self.name, "function")
