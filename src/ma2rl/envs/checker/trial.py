"""The few random episodes that a user's task plays whenever it is opened."""

import copy
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from ma2rl.core.agent_ids import any_alike
from ma2rl.envs.base import Env, Trial
from ma2rl.envs.checker.contract import CheckedSimulator
from ma2rl.envs.checker.numbering import Numbering
from ma2rl.envs.checker.random_play import play_randomly
from ma2rl.envs.checker.row_order import RowOrder
from ma2rl.envs.host import HostEnv

# The first episode is played for this many steps, however long that takes.
LEAST_STEPS = 500
# After that, the trial ends at any of these.
EPISODES, STEPS, SECONDS = 32, 2000, 2.0
# Steps for each checksum, so that a trial that got further can still be compared.
STRETCH = 100
# So many starts are looked at for agents that see the same, whatever the clock says.
STARTS = 16
# And so many steps for how rows are ordered and numbered.
ORDER_STEPS = 200
# Of the sum of some values' sizes, the share by which another CPU's rounding may move a checksum.
TOLERANCE = 1e-6

Tried = TypeVar("Tried", Env[Any], HostEnv)


def play_trial(simulator: CheckedSimulator) -> Trial:
    order, numbering = RowOrder(), Numbering(simulator.layout)
    checksums = dict(_checksums(simulator, order, numbering))
    alike = any(map(_is_alike, _starts(simulator)))
    return Trial(checksums, alike, order.changes(), numbering.differs())


def with_trial(env: Tried, trial: Trial) -> Tried:
    """The task, with what its trial showed."""
    tried = copy.copy(env)
    layout = replace(env.layout, row_order="any") if trial.reorders else env.layout
    vars(tried).update(layout=layout, adaptation=replace(env.adaptation, trial=trial))
    return tried


def _checksums(
    simulator: CheckedSimulator, order: RowOrder, numbering: Numbering
) -> Iterator[tuple[str, list[list[float]]]]:
    steps, deadline = 0, np.inf
    watches = not simulator.layout.flat and simulator.layout.row_order == "fixed"
    for seed in range(EPISODES):
        rng, sums = np.random.default_rng(seed), np.zeros((5, 2))
        before = None
        for step, (seen, outcome) in enumerate(play_randomly(simulator, seed, STEPS), 1):
            sums += [checksum(part, rng) for part in _parts(seen, outcome)]
            if watches and before is not None and steps < ORDER_STEPS:
                order.watch(before, seen)
            if steps < ORDER_STEPS:
                numbering.watch(seen)
            steps, before = steps + 1, seen
            if outcome.done or step % STRETCH == 0:
                yield f"{seed}.{(step - 1) // STRETCH}", sums.tolist()
                if outcome.done or steps >= LEAST_STEPS:
                    deadline = min(deadline, time.monotonic() + SECONDS)
                if steps >= STEPS or time.monotonic() > deadline:
                    return


def _starts(simulator: CheckedSimulator) -> Iterator[Any]:
    for seed in range(0 if simulator.layout.flat else STARTS):  # A flat team always has ids.
        yield (seen := simulator.reset(seed))
        if len(seen.alive) == 1:
            return


def _is_alike(seen: Any) -> bool:
    return any_alike(seen.entities[seen.alive], (seen.visible & seen.present)[seen.alive])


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
        [*np.ravel(() if seen.state is None else seen.state), *map(np.mean, seen.images.values())],
        np.concatenate([each.ravel() for each in flags]),
        outcome.reward,
        [outcome.terminated, outcome.truncated, outcome.won],
    )
