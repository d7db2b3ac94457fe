"""How a task is written: `family:name[,key=value...]`. This module imports no JAX."""

import contextlib
import copy
import functools
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import PurePath, PureWindowsPath
from typing import Any

from ma2rl.core.errors import InputError

Option = bool | int | float | str | list[Any] | tuple[Any, ...] | dict[Any, Any] | None

BRACKETS = {"[": "]", "(": ")", "{": "}"}
MAX_DEPTH = 16

LIST_ADVICE = "To name several tasks, put spaces between them, or in a file or Python use a list."


@dataclass(frozen=True)
class Task:
    family: str
    name: str
    options: dict[str, Option]

    @staticmethod
    def parse(text: str) -> "Task":
        head, comma, rest = (part.strip() for part in text.partition(","))
        pairs = _split(rest, text) if comma else []
        # A registry's id may have a colon of its own, and so may a path.
        split = head.partition if re.match(r"(gym|pettingzoo|sumo)\s*:", head) else head.rpartition
        family, _, name = (part.strip() for part in split(":"))
        if not (family and name):
            raise InputError(
                f"The task {text!r} is not of the form family:name, such as spread:3 or "
                "smax:2s3z, or file.py:factory."
            )
        options = {}
        for pair in pairs:
            key, _, value = (part.strip() for part in pair.partition("="))
            if not (key and value):
                raise InputError(
                    f"In the task {text!r}, {pair!r} is not of the form key=value. "
                    f"A comma begins an option. {LIST_ADVICE}"
                )
            if key in options:
                raise InputError(f"In the task {text!r}, {key} is given twice.")
            options[key] = _read_option(value, text)
        return Task(family, name, options)

    def __str__(self) -> str:
        family = PurePath(self.family).as_posix() if self.family.endswith(".py") else self.family
        options = (f"{key}={_write_option(self.options[key])}" for key in sorted(self.options))
        return ",".join([f"{family}:{self.name}", *options])


@functools.cache
def standard_name(task: str) -> str:
    """Without spaces, with its options in order, and with each value spelt in one way."""
    try:
        return str(Task.parse(task))
    except InputError:  # Whoever makes the task says what is wrong.
        return task


def standard_names(tasks: Iterable[str]) -> tuple[str, ...]:
    """A format-1 run may train on two spellings of one task, and those must stay apart."""
    written = tuple(tasks)
    standard = tuple(map(standard_name, written))
    return standard if len(set(standard)) == len(standard) else written


def without_folders(task: str) -> str:
    """A task or a policy with each absolute path cut to its last name, for what gets passed on."""
    head, *options = (part.strip() for part in task.split(","))
    source, colon, name = head.rpartition(":")
    pairs = (option.partition("=") for option in options)
    options = [_last_name(key.strip()) + sign + _last_name(x.strip()) for key, sign, x in pairs]
    return ",".join([_last_name(source) + colon + _last_name(name), *options])


def _last_name(text: str) -> str:
    value = re.sub(r"""^([\[({'"\s]|\w{2,}['"]?:(?!//))*""", "", text)  # Within a list or a dict
    opening = text.removesuffix(value)
    path = PureWindowsPath(value)  # It reads both kinds of slash.
    return opening + path.name if path.root or value.startswith("~") else text


def nested(options: Mapping[str, Option]) -> dict[str, Any]:
    """`a.b=1` is `a={b: 1}`."""
    whole: dict[str, Any] = copy.deepcopy({k: x for k, x in options.items() if "." not in k})
    for name in sorted(options.keys() - whole.keys()):
        *path, last = name.split(".")
        within = whole
        for key in path:
            if not isinstance(within := within.setdefault(key, {}), dict):
                raise InputError(f"The option {name} is a part of {key}, which is not a dict.")
        within[last] = copy.deepcopy(options[name])
    return whole


def check_option(name: str, value: object, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
        raise InputError(f"The option {name} must be a number from {low} to {high}, not {value!r}.")
    return float(value)


def _split(text: str, task: str) -> list[str]:
    """At the commas that are in no value's brackets or quotes."""
    parts, closers, start = [], list[str](), 0
    for at, character in enumerate(text):
        begins_value = text[start:at].rstrip()[-1:] in ("", "=", ":", ",", *BRACKETS)
        if closers and character == closers[-1]:
            closers.pop()
        elif closers and closers[-1] in "'\"":
            continue
        elif begins_value and character in "'\"" and character in text[at + 1 :]:
            closers.append(character)
        elif (begins_value or closers) and character in BRACKETS:
            closers.append(BRACKETS[character])
        elif character == "," and not closers:
            parts.append(text[start:at].strip())
            start = at + 1
        if len(closers) > MAX_DEPTH:
            raise InputError(f"In the task {task!r}, brackets are nested over {MAX_DEPTH} deep.")
    if closers:
        raise InputError(f"The task {task!r} lacks a closing {closers[-1]}.")
    return [*parts, text[start:].strip()]


def _read_collection(text: str, task: str) -> Option:
    items = [item for item in _split(text[1:-1], task) if item]
    if text[0] != "{":
        values = [_read_option(item, task) for item in items]
        return values if text[0] == "[" else tuple(values)
    entries = [re.fullmatch(r"""("[^"]*"|'[^']*'|[\w.+-]+)\s*[:=]\s*(.+)""", x) for x in items]
    if not all(entries):
        raise InputError(f"In the task {task!r}, {text} is not of the form {{key: value, ...}}.")
    return {_read_option(x[1], task): _read_option(x[2], task) for x in entries if x}


def _read_option(text: str, task: str = "") -> Option:
    if text and BRACKETS.get(text[0]) == text[-1]:
        return _read_collection(text, task)
    if quoted := re.fullmatch(r"""(['"])(.*)\1""", text):
        return quoted[2]
    if text == "None":
        return None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    with contextlib.suppress(ValueError):
        return int(text)
    with contextlib.suppress(ValueError):
        if not math.isnan(number := float(text)):
            return number
    return text


def _write_option(value: Option) -> str:
    if isinstance(value, dict):
        entries = (f"{_write_option(key)}:{_write_option(each)}" for key, each in value.items())
        return f"{{{','.join(entries)}}}"
    if isinstance(value, list | tuple):
        items = ",".join(map(_write_option, value))
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    if isinstance(value, str):
        plain = value and not re.search(r"^[\[({]|[,\])}]", value)
        quote = '"' if "'" in value else "'"
        return value if plain and _read_option(value.strip()) == value else quote + value + quote
    return str(value).lower() if isinstance(value, bool) else str(value)
