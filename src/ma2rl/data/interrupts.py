"""Keeping Ctrl-C and SIGTERM out of a write."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Either signal waits for the end of this short block, and then does what it would have.

    A third does not wait, in case a disk hangs. Two may be one, which a wrapper such as `timeout`
    has passed on. Python's handlers never interrupt a thread other than the main one.
    """
    received: list[int] = []
    stack = contextlib.ExitStack()

    def put_off(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if len(received) > 2:
            stack.close()

    def deliver() -> None:
        for number in dict.fromkeys(received):
            stack.callback(signal.raise_signal, number)

    with stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(deliver)
            for number in (signal.SIGINT, signal.SIGTERM):
                if (handler := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                    stack.callback(signal.signal, number, handler)
                    signal.signal(number, put_off)
        yield
