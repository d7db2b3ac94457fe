"""Mistakes that a user can put right."""

import difflib
import importlib
import re
from collections.abc import Iterable
from types import ModuleType


class InputError(ValueError):
    """A mistake in a task, setting, array or file. The command exits with status 2."""


class DamagedFileError(InputError):
    """A file no longer holds what was written to it."""


class TrainingError(RuntimeError):
    """A simulator or callback failed, or a loss is not finite. The command exits with status 1."""


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, pointing at the nearest one."""
    choices = list(known)
    message = f"Unknown {kind} {name!r}."
    shortened = [choice for choice in choices if _initials(choice) == name.lstrip("-")]
    if nearest := shortened or difflib.get_close_matches(name.lower(), choices, n=1):
        message += f" Did you mean {nearest[0]!r}?"
    if choices and not (nearest and len(choices) > 10):
        message += f" Choose from: {', '.join(choices)}."
    return InputError(message)


def _initials(name: str) -> str:
    return "".join(word[0] for word in re.findall("[a-z0-9]+", name))


def import_extra(module: str, *, extra: str, needed_for: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{needed_for} needs the '{extra}' extra ({error}). "
            f"In a clone of ma2rl, run: pip install -e '.[{extra}]'"
        ) from error
