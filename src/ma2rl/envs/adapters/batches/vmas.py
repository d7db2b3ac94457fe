"""VMAS, whose worlds are batched in PyTorch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ma2rl.envs.adapters.batches.base import BatchedEnv, Seeds, Seen, Stepped
from ma2rl.envs.adapters.reader import ByAgent


class Vmas(BatchedEnv):
    library, restarts = "VMAS", True

    def __init__(self, task: str, env: Any) -> None:
        self.env, self.copies = env, env.num_envs
        self._names = [agent.name for agent in env.agents]
        self.observation_spaces = self._by_agent(env.observation_space)
        self.action_spaces = self._by_agent(env.action_space)
        # Every scenario of VMAS's own is a class named Scenario, in a file named for the task.
        kind = type(env.scenario)
        file = Path(kind.make_world.__code__.co_filename).stem
        self.metadata = {"name": file if kind.__name__ == "Scenario" else kind.__name__}

    def reset(self, seeds: Seeds) -> Seen:
        return self._seen(self.env.reset(seed=int(seeds[0])))

    def step(self, actions: ByAgent) -> Stepped:
        env = self.env
        observations, rewards, *flags, infos = env.step([actions[name] for name in self._names])
        terminated, *told = _arrays(flags)
        cut = told[0] if told else _arrays(env.steps) >= (env.max_steps or np.inf)
        terminated = terminated if told else terminated & ~cut
        paid = np.stack([x.ravel() for x in _arrays(list(self._by_agent(rewards).values()))], 1)
        return Stepped(self._seen(observations, infos), paid, terminated[:, None], cut[:, None])

    def restart(self, ended: np.ndarray, seeds: Seeds) -> Seen:
        for copy in np.flatnonzero(ended).tolist():
            self.env.reset_at(copy, return_observations=False)
        return self._seen(self.env.get_from_scenario(True, False, False, False)[0])

    def render(self) -> Any:
        return self.env.render(mode="rgb_array")

    def close(self) -> None:
        if self.env.viewer is not None:
            self.env.viewer.close()

    def _seen(self, observations: Any, infos: Any = None) -> Seen:
        def of_copy(copy: int) -> ByAgent:
            by_agent = self._by_agent(infos) if infos else {}
            return jax.tree.map(lambda each: _arrays(each[copy].squeeze()), by_agent)

        return Seen({name: _arrays(x) for name, x in self._by_agent(observations).items()}, of_copy)

    def _by_agent(self, values: Any) -> dict[str, Any]:
        if isinstance(values, Mapping):
            return {name: values[name] for name in self._names}
        return dict(zip(self._names, values, strict=True))


def _arrays(tensors: Any) -> Any:
    return jax.tree.map(lambda each: each.numpy(force=True), tensors)
