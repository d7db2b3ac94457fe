"""A replay buffer: the newest rollouts of one seed and one group of tasks, in memory and on disk.

A save adds files with the rollouts since the last, and deletes those that no checkpoint needs.
"""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ma2rl.core.errors import DamagedFileError
from ma2rl.core.trees import take
from ma2rl.store.tensors import TensorFormat

BUFFER_FOLDER = "buffer"
BUFFER_FORMAT = TensorFormat("replay buffer", version=1, upgrades={})
MOST_FILE_BYTES = 2**26
# A λ-return follows the actions that were played, so it is truest for the newest policies.
RECENCY = 3


def bytes_of(shapes: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


class ReplayBuffer:
    """Rollouts are numbered by their update. Their leaves start with the axes `time env`."""

    def __init__(self, shapes: Any, capacity: int) -> None:
        """It holds `capacity` rollouts, and takes its memory as it fills."""
        self._arrays = jax.tree.map(
            lambda x: np.zeros((capacity, x.shape[1], x.shape[0], *x.shape[2:]), x.dtype), shapes
        )
        self._envs = jax.tree.leaves(shapes)[0].shape[1]
        self._numbers, self._saved = np.full(capacity, -1), 0
        self._per_file = max(MOST_FILE_BYTES // bytes_of(shapes), 1)

    def __len__(self) -> int:
        return int((self._numbers >= 0).sum())

    def add(self, number: int, rollout: Any) -> None:
        slot = number % len(self._numbers)
        self._put(slot, number, jax.tree.map(lambda x: x.swapaxes(0, 1), rollout))

    def sample(self, count: int, rng: np.random.Generator) -> Any:
        """A rollout of `count` envs. Half of them come from its newest eighth."""
        ages = (len(self) * rng.random(count) ** RECENCY).astype(int)
        slots = np.argsort(-self._numbers)[ages]
        envs = rng.integers(self._envs, size=count)
        return jax.tree.map(lambda x: x[slots, envs].swapaxes(0, 1), self._arrays)

    def save(self, folder: Path, updates: int) -> None:
        """Before the checkpoint of so many updates. The one before that keeps its files too."""
        folder.mkdir(parents=True, exist_ok=True)
        capacity = len(self._numbers)
        for path, numbers in _files(folder):  # Later ones are from a run that was cut short.
            if not self._saved - capacity < numbers.stop <= self._saved:
                path.unlink()
        for start in range(max(self._saved, updates - capacity), updates, self._per_file):
            stop = min(start + self._per_file, updates)
            path = folder / f"{start}-{stop}.safetensors"
            BUFFER_FORMAT.write(path, take(self._arrays, np.arange(start, stop) % capacity), {})
        self._saved = updates

    def restore(self, folder: Path, updates: int) -> bool:
        """As it was after so many updates. False if a part of that is missing or damaged."""
        capacity, self._saved = len(self._numbers), updates
        for path, numbers in _files(folder):
            if not updates - capacity < numbers.stop <= updates or len(numbers) > capacity:
                continue
            slots = np.array(numbers) % capacity
            try:
                stored = BUFFER_FORMAT.read_tree(path, take(self._arrays, slots))
            except DamagedFileError:
                continue
            self._put(slots, numbers, stored)
        return bool((self._numbers >= max(updates - capacity, 0)).sum() == min(updates, capacity))

    def _put(self, slots: Any, numbers: Any, values: Any) -> None:
        for array, leaf in zip(*map(jax.tree.leaves, (self._arrays, values)), strict=True):
            array[slots] = leaf
        self._numbers[slots] = numbers


def _files(folder: Path) -> Iterator[tuple[Path, range]]:
    """Oldest first, each with the numbers of its rollouts."""
    names = (re.fullmatch(r"(\d+)-(\d+)\.safetensors", path.name) for path in folder.glob("*"))
    for name in sorted(filter(None, names), key=lambda name: int(name[1])):
        yield folder / name[0], range(int(name[1]), int(name[2]))
