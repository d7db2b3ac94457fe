"""Playing a simulator with random legal actions."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ma2rl.core.spaces import random_code
from ma2rl.core.types import Outcome
from ma2rl.envs.checker.contract import CheckedSimulator


def play_randomly(
    simulator: CheckedSimulator, seed: int, steps: int
) -> Iterator[tuple[Any, Outcome]]:
    """One episode, or its first `steps`: each observation, and what acting on it led to."""
    rng, seen = np.random.default_rng(seed), simulator.reset(seed)
    for _ in range(steps):
        if (space := simulator.layout.action_space) is None:
            actions = (rng.random(seen.action_mask.shape) + seen.action_mask).argmax(-1)
        else:
            actions = random_code(space, seen.action_mask, rng.random)
        following, outcome = simulator.step(actions)
        yield seen, outcome
        if outcome.done:
            return
        seen = following
