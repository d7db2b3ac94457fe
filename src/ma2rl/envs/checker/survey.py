"""Trying a task with random legal actions, to see what it is like and whether it is sound."""

import collections
import contextlib
import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ma2rl.core.errors import InputError, TrainingError
from ma2rl.core.spaces import random_code
from ma2rl.core.types import Outcome
from ma2rl.envs.checker.contract import CheckedSimulator, Heartbeat, describe_breach
from ma2rl.envs.checker.opposition import Ending, Rewards, Verdict, rivals
from ma2rl.envs.checker.row_order import RowOrder
from ma2rl.envs.host import Breach, HostEnv
from ma2rl.envs.workers.simulators import SEED_LIMIT

EPISODE_STEPS = 10_000
REPEATED_STEPS = 50
# Opposed rewards may be rare under random play, so they are looked for over this many steps.
REWARD_STEPS = 3_000
# And agents that never win together, over at most this many steps and episodes.
VERDICT_STEPS, VERDICT_EPISODES = 30_000, 500


@dataclass
class Survey:
    """Rows are counted once for each living agent and step, without the agent's own."""

    episodes: int = 0
    unfinished: int = 0
    steps: int = 0
    reward: float = 0.0
    wins: int = 0
    rows: int = 0
    hidden_rows: int = 0
    hidden_rows_with_values: int = 0
    hidden_targets_allowed: int = 0
    uneven: bool = False
    """Whether agents' rewards ever differed in a step."""
    rewards: list[Rewards] = field(default_factory=list)
    """By episode, where they may be opposed."""
    endings: list[Ending] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)
    seed_repeats: bool = True
    copies_agree: bool = True
    row_order: RowOrder = field(default_factory=RowOrder)
    breaches: dict[str, str] = field(default_factory=dict)
    """The first breach of each rule, described. A rule is known by its fix."""
    breach_counts: collections.Counter[str] = field(default_factory=collections.Counter)
    failure: str | None = None
    """The error that ended the survey early."""

    def note(self, breach: Breach, step: int) -> None:
        self.breaches.setdefault(breach.fix, describe_breach(breach, step))
        self.breach_counts[breach.fix] += 1

    def count(self, seen: Any) -> None:
        real = seen.present & seen.alive[:, None]
        hidden = real & ~seen.visible
        self.rows += int(real[:, 1:].sum())
        self.hidden_rows += int(hidden[:, 1:].sum())
        self.hidden_rows_with_values += int((hidden & seen.entities.any(-1)).sum())
        targeted = seen.action_mask[:, seen.action_mask.shape[1] - seen.target_rows.shape[1] :]
        unseen = np.take_along_axis(hidden, seen.target_rows, axis=1)
        self.hidden_targets_allowed += int((targeted & unseen).sum())


def play_randomly(
    simulator: CheckedSimulator, seed: int, steps: int
) -> Iterator[tuple[Any, Outcome]]:
    """One episode, or its first `steps`: each observation, and what acting on it led to."""
    rng, seen = np.random.default_rng(seed), simulator.reset(seed)
    for _ in range(steps):
        if simulator.space is None:
            actions = (rng.random(seen.action_mask.shape) + seen.action_mask).argmax(-1)
        else:
            actions = random_code(simulator.space, seen.action_mask, rng.random)
        following, outcome = simulator.step(actions)
        yield seen, outcome
        if outcome.done:
            return
        seen = following


def survey(
    env: HostEnv, episodes: int, seed: int, heartbeat: Heartbeat, *, pure: bool = False
) -> Survey:
    """A `pure` task is made of JAX functions, so its copies cannot differ."""
    found = Survey()
    seeds = np.random.default_rng(seed).integers(SEED_LIMIT, size=episodes).tolist()
    try:
        with contextlib.closing(CheckedSimulator(env, heartbeat, found.note)) as simulator:
            for episode_seed in seeds:
                before = None
                for seen, outcome in play_randomly(simulator, episode_seed, EPISODE_STEPS):
                    if before is not None:
                        found.row_order.watch(before, seen)
                    before = seen
                    found.count(seen)
                    found.steps += 1
                    found.reward += float(outcome.team_reward(seen.members, env.adaptation.reward))
                    found.uneven |= outcome.by_agent and bool(outcome.uneven(seen.members))
                found.episodes += 1
                found.unfinished += not outcome.done
                found.wins += bool(outcome.done and outcome.won)
            if not found.breaches:
                if len(env.adaptation.agents) > 1 and (found.uneven or not found.reward):
                    _gather_rewards(found, simulator, seeds[0])
                    if found.wins and found.uneven:
                        found.verdicts = _verdicts(simulator, seeds[0])
                alone = _opening(simulator, seeds[0])
                found.seed_repeats = _opening(simulator, seeds[0]) == alone
                if found.seed_repeats and not pure:
                    found.copies_agree = (
                        _opening_beside(simulator, env, seeds[0], heartbeat) == alone
                    )
    except (InputError, TrainingError) as error:
        found.failure = str(error)
    return found


def play_for_verdicts(env: HostEnv, heartbeat: Heartbeat) -> list[Verdict]:
    with contextlib.closing(CheckedSimulator(env, heartbeat)) as simulator:
        return _verdicts(simulator, 0)


def _gather_rewards(found: Survey, simulator: CheckedSimulator, seed: int) -> None:
    left = REWARD_STEPS
    while left > 0:
        steps = play_randomly(simulator, (seed + left) % SEED_LIMIT, REWARD_STEPS // 10)
        outcomes = [outcome for _, outcome in steps]
        found.rewards.append(rewards := np.stack([outcome.reward for outcome in outcomes]))
        found.endings.append(Ending(rewards.sum(0), len(rewards), not outcomes[-1].terminated))
        left -= len(rewards)


def _verdicts(simulator: CheckedSimulator, seed: int) -> list[Verdict]:
    """Until some are found to be rivals, or all to win together."""
    verdicts: list[Verdict] = []
    left = VERDICT_STEPS
    while left > 0 and len(verdicts) < VERDICT_EPISODES and not rivals(verdicts):
        steps = list(play_randomly(simulator, (seed + left) % SEED_LIMIT, left))
        seen, outcome = steps[-1]
        if (winners := simulator.winners()) is None or not outcome.done:
            break
        returns = np.sum([outcome.reward for _, outcome in steps], axis=0)
        verdicts.append(Verdict(returns, winners, seen.alive))
        if winners[seen.members].all():
            break
        left -= len(steps)
    return verdicts


def _opening(
    simulator: CheckedSimulator, seed: int, between_steps: Iterator[Any] | None = None
) -> bytes:
    """A digest of an episode's first steps."""
    digest = hashlib.sha256()
    for seen, outcome in play_randomly(simulator, seed, REPEATED_STEPS):
        digest.update(seen.entities.tobytes() + seen.visible.tobytes() + outcome.reward.tobytes())
        if between_steps:
            next(between_steps)
    return digest.digest()


def _opening_beside(
    neighbour: CheckedSimulator, env: HostEnv, seed: int, heartbeat: Heartbeat
) -> bytes | None:
    """That of a new copy while its neighbour plays too, as in a worker. None if they cannot."""
    others = (play_randomly(neighbour, (seed + n) % SEED_LIMIT, 2) for n in itertools.count(1))
    try:
        with contextlib.closing(CheckedSimulator(env, heartbeat)) as copy:
            return _opening(copy, seed, itertools.chain.from_iterable(others))
    except (InputError, TrainingError):
        return None
