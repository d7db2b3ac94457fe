"""`random` and `np.random`, as if each copy of a simulator had a process to itself."""

import contextlib
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

# Episodes' seeds are below this, so a simulator that seeds with one is seen to change the state.
SEED_OFFSET = 2**31


class _Generator(NamedTuple):
    seed: Callable[[int], None]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], None]


GENERATORS = (
    _Generator(random.seed, random.getstate, random.setstate),
    _Generator(np.random.seed, np.random.get_state, np.random.set_state),
)


class OwnGlobalRandom:
    """One copy's states of the global generators, which stand in within a `with` block.

    Swapping a state costs as much as a light simulator's step. So a generator that the first reset
    leaves alone is not swapped again.
    """

    def __init__(self) -> None:
        self._states: dict[_Generator, Any] = {each: each.get_state() for each in GENERATORS}
        self._first_reset = True

    @contextlib.contextmanager
    def resetting(self, seed: int) -> Iterator[None]:
        with self:
            for each in self._states:
                each.seed(seed + SEED_OFFSET)
            before = {each: _fingerprint(each) for each in self._states if self._first_reset}
            yield
            unused = [each for each, state in before.items() if _fingerprint(each) == state]
        for each in unused:
            del self._states[each]
        self._first_reset = False

    def _swap(self, *error: object) -> None:
        for each, state in self._states.items():
            self._states[each] = each.get_state()
            each.set_state(state)

    __enter__ = __exit__ = _swap


def _fingerprint(generator: _Generator) -> bytes:
    return pickle.dumps(generator.get_state())
