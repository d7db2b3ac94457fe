"""Finding out whether a trained policy plays better greedily or by sampling.

Greedy agents can block each other or go round in circles, where chance would free them.
"""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ma2rl.core.network import Memory
from ma2rl.core.players import Move, Player
from ma2rl.core.settings import MAX_SEED
from ma2rl.core.types import Observation, Size
from ma2rl.play.acting import Actor
from ma2rl.play.base import MAX_EPISODE_STEPS, Source
from ma2rl.play.hosted import COPIES
from ma2rl.play.sources import open_source
from ma2rl.store import Policy
from ma2rl.training.job import Job

# The comparison plays at most this share of a run's steps.
STEP_SHARE = 0.1
LEAST_EPISODES, MOST_EPISODES = 4, 256
# Each task compiles a program, so a few stand for their family.
MOST_TASKS = 3
# An episode is given up once it is this many times as long as any in training.
PATIENCE = 10
# The standard errors by which sampling must lead. A single lucky episode makes a lead of 1.
LEAD = 1.5

Returns = Float[np.ndarray, " episode"]


class ModeChooser:
    def __init__(
        self, job: Job, steps: int, longest: Mapping[str, int], cleanup: contextlib.ExitStack
    ) -> None:
        """The run has made `steps`. `longest` has the length of each family's longest episode."""
        self._steps, self._longest = steps / len(job.families), longest
        self._sources: dict[str, list[Source]] = {}
        run = job.settings.run
        copies = min(family.settings.learn.envs for family in job.families.values())
        if copies < (run.workers or COPIES):  # No more simulators than the run had
            run = dataclasses.replace(run, workers=copies)
        for name, family in job.families.items():
            # Recorded play cannot be played again, but a task to evaluate on can.
            envs = [job.envs[task] for task in family.envs or job.eval_envs]
            envs = [env for env in envs if env.layout.family == name]
            self._sources[name] = [
                cleanup.enter_context(contextlib.closing(open_source(env, run)))
                for env in envs[:: math.ceil(len(envs) / MOST_TASKS) or 1]
            ]

    def choose(self, policy: Policy, seed: int) -> Policy:
        """The policy, set to play in the better way. Where that cannot be told, it is unchanged."""
        unseen = seed + MAX_SEED + 1  # No score is ever of these episodes.
        members = (
            dataclasses.replace(each, samples=self._samples(each, unseen))
            for each in policy.by_family.values()
        )
        return Policy.joined(*members)

    def _samples(self, policy: Policy, seed: int) -> bool:
        sources, longest = self._sources[policy.layout.family], self._longest[policy.layout.family]
        affordable = STEP_SHARE * self._steps / (2 * longest * max(len(sources), 1))
        if not sources or (episodes := min(int(affordable), MOST_EPISODES)) < LEAST_EPISODES:
            return policy.samples
        patience, pairs = min(PATIENCE * longest, MAX_EPISODE_STEPS // 2), []
        for source in sources:
            greedy, sampled = (
                _returns(source, policy, sample, episodes, seed, patience) for sample in (0, 1)
            )
            source.close()  # Or each task's idle workers would stay in memory.
            if greedy is None or sampled is None:
                return True
            pairs.append((greedy, sampled))
        return sampling_is_better(pairs)


def sampling_is_better(pairs: Sequence[tuple[Returns, Returns]]) -> bool:
    """From each task's greedy and sampled returns, on the same starts.

    Tasks weigh alike.
    """
    gains = np.concatenate(
        [(sampled - greedy) / (np.std([greedy, sampled]) or 1) for greedy, sampled in pairs]
    )
    return bool(gains.mean() > LEAD * gains.std(ddof=1) / math.sqrt(len(gains)))


class _Either(Player):
    """An actor whose noise is switched by an array, so that both modes share one program."""

    actor: Actor
    noise: Float[Array, ""]

    @property
    def neighbours(self) -> int:
        return self.actor.neighbours

    def read(self, observation: Observation) -> Observation:
        return self.actor.read(observation)

    def blank_memory(self, size: Size) -> Memory:
        return self.actor.blank_memory(size)

    def draw(self, key: PRNGKeyArray, size: Size) -> Any:
        draws = self.actor.draw(key, size)
        scaled = jax.tree.map(lambda each: self.noise * each, draws)
        return dataclasses.replace(scaled, lost=draws.lost)  # Greedy play loses messages too.

    def __call__(self, observation: Observation, memory: Memory, draws: Any) -> Move:
        return self.actor(observation, memory, draws)


def _returns(
    source: Source, policy: Policy, sample: int, episodes: int, seed: int, patience: int
) -> Returns | None:
    """None if an episode outlasts our `patience`."""
    noise: Any = np.float32(sample)
    player, (returns, lengths) = _Either(policy.actor(sample=True), noise), np.zeros((2, episodes))
    with contextlib.closing(source.results(player, episodes, seed)) as played:
        for episode, members, outcome in played:
            np.add.at(returns, episode, outcome.team_reward(members, policy.reward))
            np.add.at(lengths, episode, 1)
            if lengths.max() > patience:
                source.close()  # Its simulators are in mid-episode.
                return None
    return np.asarray(returns)
