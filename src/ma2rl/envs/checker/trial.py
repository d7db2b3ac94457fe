"""The few random episodes that a user's task plays whenever it is opened."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from ma2rl.core.agent_ids import any_alike
from ma2rl.envs.base import Trial
from ma2rl.envs.checker.contract import CheckedSimulator
from ma2rl.envs.checker.survey import play_randomly

EPISODE_STEPS = 500
# No further episode begins after any of these. The clock starts once the first has ended.
EPISODES, STEPS, SECONDS = 32, 500, 2.0
# Of the sum of some values' sizes, the share by which another CPU's rounding may move a checksum.
TOLERANCE = 1e-6


def play_trial(simulator: CheckedSimulator) -> Trial:
    checksums, alike, steps, deadline = {}, False, 0, np.inf
    for seed in range(EPISODES):
        rng, sums, started = np.random.default_rng(seed), np.zeros((5, 2)), False
        for seen, outcome in play_randomly(simulator, seed, EPISODE_STEPS):
            new, started = seen.alive & ~np.asarray(started), seen.alive | started
            alike = alike or any_alike(seen.entities[new], (seen.visible & seen.present)[new])
            sums += [checksum(part, rng) for part in _parts(seen, outcome)]
            steps += 1
        checksums[str(seed)] = sums.tolist()
        deadline = min(deadline, time.monotonic() + SECONDS)
        if steps >= STEPS or time.monotonic() > deadline:
            break
    return Trial(checksums, alike)


def checksum(values: Any, rng: np.random.Generator) -> tuple[float, float]:
    """A randomly weighted sum, and its scale. Unlike a hash, it can be compared up to rounding."""
    flat = np.nan_to_num(np.ravel(values)).astype(float)
    return float(flat @ rng.uniform(-1, 1, flat.size)), float(np.abs(flat).sum())


def agree(some: Sequence[Sequence[float]], others: Sequence[Sequence[float]]) -> bool:
    """Whether two lists of checksums are of the same values."""
    ours, theirs = np.array(some), np.array(others)
    return ours.shape == theirs.shape and bool(
        (abs(ours - theirs) <= TOLERANCE * ours[:, 1:]).all()
    )


def _parts(seen: Any, outcome: Any) -> tuple[Any, ...]:
    """Apart, since they may be in very different units."""
    real = seen.present & seen.alive[:, None]
    flags = seen.visible & real, seen.action_mask & seen.alive[:, None], seen.alive
    return (
        np.where(real[..., None], seen.entities, 0),
        () if seen.state is None else seen.state,
        np.concatenate([each.ravel() for each in flags]),
        outcome.reward,
        [outcome.terminated, outcome.truncated, outcome.won],
    )
