"""The first copy of a batch, with a `ParallelEnv`'s interface: for checks, replays and wrappers."""

from typing import Any

import jax
import numpy as np

from ma2rl.envs.adapters.batches.base import BatchedEnv
from ma2rl.envs.adapters.reader import ByAgent
from ma2rl.envs.adapters.wrapper import Wrapper


class FirstCopy(Wrapper):
    """The other copies get the same seed and the same actions."""

    def __init__(self, batch: BatchedEnv) -> None:
        super().__init__(batch)
        self.agents, self._last = batch.agents, dict[Any, Any]()

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[ByAgent, ByAgent]:
        self.agents, self._seeds = self.env.agents, np.full(self.env.copies, seed or 0)
        self._ended = np.zeros((self.env.copies, len(self.agents)), bool)
        first: tuple[ByAgent, ByAgent] = self.env.reset(self._seeds).of_copy(0)
        return first

    def step(self, actions: ByAgent) -> tuple[ByAgent, ...]:
        batch, acted = self.env, self.agents
        self._last |= actions  # An agent that has ended still needs one.
        for_all = jax.tree.map(lambda x: np.stack([x] * batch.copies), list(self._last.values()))
        seen, *results = batch.step(dict(zip(self._last, for_all, strict=True)))
        self._ended |= results[1] | results[2]
        rewards, terminated, truncated = (
            {
                agent: x
                for agent, x in zip(batch.agents, own.tolist(), strict=True)
                if agent in acted
            }
            for own in (np.broadcast_to(each[0], len(batch.agents)) for each in results)
        )
        self.agents = [agent for agent in acted if not (terminated[agent] or truncated[agent])]
        observations, infos = seen.of_copy(0)
        if self.agents and (over := self._ended.all(1)).any():
            self._ended[over] = False
            batch.restart(over, self._seeds)
        return observations, rewards, terminated, truncated, infos
