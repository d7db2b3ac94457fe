"""Whether a simulator plays a seed's episode again, alone and beside another copy."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterator
from typing import Any

from ma2rl.envs.checker.contract import CheckedSimulator
from ma2rl.envs.checker.random_play import play_randomly
from ma2rl.envs.host import Heartbeat, HostEnv

STEPS = 10


def repeats(simulator: CheckedSimulator, seed: int, steps: int = STEPS) -> bool:
    return _opening(simulator, seed, steps) == _opening(simulator, seed, steps)


def shares_a_process(first: CheckedSimulator, env: HostEnv, heartbeat: Heartbeat) -> bool:
    """Whether a second copy plays as the first did, while that plays too. It may raise or hang.

    One that ignores its seed can only be seen to run.
    """
    alone = _opening(first, 0, STEPS)
    others = (play_randomly(first, seed, STEPS) for seed in itertools.count(1))
    with contextlib.closing(CheckedSimulator(env, heartbeat, first.on_breach)) as second:
        beside = _opening(second, 0, STEPS, itertools.chain.from_iterable(others))
        return beside == alone or not repeats(second, 0)


def _opening(
    simulator: CheckedSimulator, seed: int, steps: int, between: Iterator[Any] | None = None
) -> bytes:
    """A digest of an episode's first steps."""
    digest = hashlib.sha256()
    for seen, outcome in play_randomly(simulator, seed, steps):
        for array in (seen.entities, seen.visible, outcome.reward, *seen.images.values()):
            digest.update(array.tobytes())
        if between:
            next(between)
    return digest.digest()
