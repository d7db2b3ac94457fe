"""Standard output is for a command's results. Whatever else is written there goes to errors."""

import builtins
import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from typing import TextIO

from ma2rl.core.paths import write_failure
from ma2rl.core.user_code import printing_to

_results: list[TextIO] = []


def results() -> TextIO:
    return _results[-1] if _results else sys.stdout


def print(*values: object, sep: str = " ", file: TextIO | None = None) -> None:
    """The one that commands import. The built-in one is left to users' code."""
    builtins.print(*values, sep=sep, file=file or results())


@contextlib.contextmanager
def only_results(*, until_exit: bool) -> Iterator[None]:
    """With `until_exit` it outlasts the block, for threads, exit hooks and libraries' buffers."""
    with contextlib.ExitStack() as stack:
        stream = sys.stdout
        real = stack.enter_context(_diverted_descriptor(restore=not until_exit))
        on_descriptor = real is not None and _descriptor_of(stream) == 1
        if real is not None and on_descriptor:
            stream = stack.enter_context(_opened_like(stream, real))
        if not until_exit or not on_descriptor:
            stack.enter_context(printing_to(sys.stdout if on_descriptor else sys.stderr))
        _results.append(stream)
        stack.callback(_results.pop)
        yield


@contextlib.contextmanager
def _diverted_descriptor(*, restore: bool) -> Iterator[int | None]:
    """For C libraries and child processes. Yields a private copy of what descriptor 1 was."""
    stream = sys.__stdout__
    if stream is None or sys.__stderr__ is None:  # It was closed, and may now be any file.
        yield None
        return
    _flush(stream)
    real = os.dup(1)
    os.dup2(2, 1)
    try:
        yield real
    finally:
        _flush(stream)
        if restore:
            os.dup2(real, 1)
        os.close(real)


@contextlib.contextmanager
def _opened_like(stream: TextIO, descriptor: int) -> Iterator[TextIO]:
    copy = os.fdopen(descriptor, "w", encoding=stream.encoding, errors=stream.errors, closefd=False)
    try:
        yield copy
    finally:
        try:
            copy.close()
        except BrokenPipeError:  # Its reader has had enough, as `head` does.
            pass
        except OSError as error:
            raise write_failure("to standard output", error) from error


def _descriptor_of(stream: TextIO) -> int | None:
    try:
        return stream.fileno()
    except (AttributeError, OSError, ValueError):
        return None


def _flush(stream: TextIO) -> None:
    """Python's buffer and C's, so that their text goes where the descriptor now leads."""
    with contextlib.suppress(OSError, ValueError):  # A user's code may have closed it.
        stream.flush()
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)
