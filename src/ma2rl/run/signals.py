"""Ctrl-C and SIGTERM, put off until there is something whole to save."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

# Wrappers such as `timeout` and `uv run` deliver one Ctrl-C twice.
SECONDS_BETWEEN_PRESSES = 1.0


@contextlib.contextmanager
def deferred_stop() -> Iterator[Callable[[], bool]]:
    """Yields a function that says whether a stop is wanted. The stop happens on leaving.

    Ctrl-C then raises `KeyboardInterrupt` and SIGTERM `SystemExit`, after any handler that the
    program had for them. A second Ctrl-C does not wait. Python gives signals only to the main
    thread, so in any other this does nothing.
    """
    received: dict[int, float] = {}

    def remember(number: int, frame: FrameType | None) -> None:
        first = received.setdefault(number, time.monotonic())
        if number == signal.SIGINT and time.monotonic() - first > SECONDS_BETWEEN_PRESSES:
            raise KeyboardInterrupt

    previous = {
        int(number): signal.signal(number, remember)
        for number in (signal.SIGINT, signal.SIGTERM)
        if threading.current_thread() is threading.main_thread()
        and signal.getsignal(number) not in (signal.SIG_IGN, None)
    }
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    for number in received:
        if callable(handler := previous[number]):
            handler(number, None)
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
