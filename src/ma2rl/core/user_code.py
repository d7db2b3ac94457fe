"""Importing a user's file or module, and saying in their own lines how it failed."""

import contextlib
import hashlib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, TextIO

from ma2rl.core.errors import InputError, TrainingError, unknown
from ma2rl.core.paths import user_path

PACKAGE = str(Path(__file__).parents[1])
FRAMES_SHOWN = 5
STREAMS = ("stdout", "stderr", "__stdout__", "__stderr__")

# A user's `sys.stdout = TextIOWrapper(sys.stdout.buffer)` closes our stream if it is collected.
_displaced: list[TextIO] = []


def find_source(place: str) -> Path | str | None:
    """A file, or a module's name, without importing it. None if there is no such module."""
    if not place.endswith(".py"):
        return place if _is_module(place) else None
    path = user_path(place).resolve()
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    return path


def import_source(source: Path | str) -> ModuleType:
    if isinstance(source, Path):
        return _import_file(source)
    _search_also(Path.cwd())
    return importlib.import_module(source)


def find_function(source: Path | str, name: str, role: str) -> Callable[..., Any]:
    module = import_source(source)
    if callable(function := getattr(module, name, None)):
        return function
    own = (
        name
        for name, value in vars(module).items()
        if callable(value) and getattr(value, "__module__", None) == module.__name__
    )
    raise InputError(f"In {source}: {unknown(role, name, own)}")


def kinds_of(thing: object) -> set[str]:
    """Its class and their bases, as `package.Class`. To ask `isinstance` would need an import."""
    return {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(thing).__mro__}


def in_users_words(error: BaseException) -> str:
    """An exception's type and message, then the last lines outside ma2rl that led to it."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((PACKAGE, "<frozen", contextlib.__file__))
    ]
    lines = traceback.format_exception_only(error) + traceback.format_list(frames[-FRAMES_SHOWN:])
    return "".join(lines).rstrip()


@contextlib.contextmanager
def blaming(task: str, when: str, kind: type[Exception] = TrainingError) -> Iterator[None]:
    """Turn whatever the user's code raises, `sys.exit` included, into an error of our own."""
    try:
        yield
    except (InputError, TrainingError):
        raise
    except (Exception, SystemExit) as error:
        raise blame(task, when, error, kind) from error


def blame(
    task: str, when: str, error: BaseException, kind: type[Exception] = TrainingError
) -> Exception:
    verb = "exited" if isinstance(error, SystemExit) else "failed"
    return kind(f"{task} {verb} {when}: {in_users_words(error)}")


@contextlib.contextmanager
def printing_to(stream: TextIO) -> Iterator[None]:
    """As `redirect_stdout`, but it holds while JaxMARL loads, which resets both streams."""
    streams = {name: getattr(sys, name) for name in STREAMS}
    vars(sys).update(stdout=stream, __stdout__=stream, __stderr__=sys.stderr)
    try:
        yield
    finally:
        for each in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                each.flush()
            if each is not stream and each is not streams["stderr"]:
                _displaced.append(each)
        vars(sys).update(streams)


def _is_module(name: str) -> bool:
    """Whether `name` starts with a package that is installed, or is in the working folder."""
    top = name.partition(".")[0]
    if not all(part.isidentifier() for part in name.split(".")):
        return False
    return top in sys.modules or any(
        (importlib.util.find_spec(top), Path(top).is_dir(), Path(f"{top}.py").is_file())
    )


def _import_file(path: Path) -> ModuleType:
    # Named by its content too: two files may share a name, and one may be edited mid-session.
    digest = hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:12]
    name = f"{path.stem.replace('.', '_')}_{digest}"
    if name not in sys.modules:
        _search_also(path.parent)  # It can import its neighbours, as under `python file.py`.
        spec: Any = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _search_also(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
