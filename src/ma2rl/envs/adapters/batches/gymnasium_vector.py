"""Gymnasium's `VectorEnv`, in each of its three ways to reset a copy."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ma2rl.core.user_code import kinds_of
from ma2rl.envs.adapters.batches.base import BatchedEnv, Seeds, Seen, Stepped, with_finals
from ma2rl.envs.adapters.gymnasium_team import MASK_METHODS, team_keys
from ma2rl.envs.adapters.reader import ByAgent

# These hold plain environments, and so can seed and reset each by itself.
OF_PLAIN_ENVS = {"gymnasium.SyncVectorEnv", "gymnasium.AsyncVectorEnv"}


class GymnasiumVector(BatchedEnv):
    library = "Gymnasium"

    def __init__(self, task: str, env: Any) -> None:
        self.env, self.copies = env, env.num_envs
        observed, acted = env.single_observation_space, env.single_action_space
        self._keys, self._is_keyed = team_keys(observed, acted), isinstance(acted, Mapping)
        self._names = [*self._keys] or ["agent_0"]
        self.observation_spaces, self.action_spaces = map(self._by_agent, (observed, acted))
        inner, self._masks = env.unwrapped, None
        self._holds_envs = bool(kinds_of(inner) & OF_PLAIN_ENVS)
        # Named as one copy would be, so that a policy plays either.
        name = type(inner).__name__.replace("VectorEnv", "Env")
        if self._holds_envs:
            name = _name_of_first(inner)
            found = (x for x in MASK_METHODS if inner.call("has_wrapper_attr", x)[0])
            self._masks = next(found, None)
        self.metadata = {**env.metadata, "name": name}
        mode = self.metadata.get("autoreset_mode")
        self._mode = getattr(mode, "value", mode) or "NextStep"
        # Before Gymnasium 1.1 there is no mode, and no way to reset one copy.
        if mode and self._mode == "NextStep" and self._holds_envs and inner is env:
            self._mode = "Disabled"  # Reset before its next step, a copy does not reset again.
        self.restarts = self._mode == "Disabled"

    def reset(self, seeds: Seeds) -> Seen:
        return self._seen(*self.env.reset(seed=self._seed(seeds)))

    def step(self, actions: ByAgent) -> Stepped:
        in_order = tuple(actions[name] for name in self._names)
        joined = dict(actions) if self._is_keyed else in_order
        answer = self.env.step(joined if self._keys else in_order[0])
        observations, *results, infos = answer
        rewards, terminated, truncated = (np.reshape(x, (self.copies, -1)) for x in results)
        if rewards.shape[1] == 1:  # The team's, and so the sum of theirs.
            rewards = rewards.repeat(len(in_order), axis=1) / len(in_order)
        seen = self._following = self._seen(observations, infos)
        if finals := {copy: infos["final_obs"][copy] for copy in _holders(infos, "final_obs")}:
            last = self._seen(with_finals(observations, finals), infos.get("final_info", {}))
            others = self._following.infos
            seen = Seen(last.observations, lambda at: (last.infos if at in finals else others)(at))
        return Stepped(seen, rewards, terminated, truncated)

    def restart(self, ended: np.ndarray, seeds: Seeds) -> Seen | None:
        if self._mode == "Disabled":
            seed = self._seed(seeds) if self._holds_envs else None
            return self._seen(*self.env.reset(seed=seed, options={"reset_mask": ended.copy()}))
        return self._following if self._mode == "SameStep" else None

    def render(self) -> Any:
        return (pictures := self.env.render()) and pictures[0]

    def _seed(self, seeds: Seeds) -> Any:
        return seeds.tolist() if self._holds_envs else int(seeds[0])

    def _seen(self, observations: Any, infos: Mapping[str, Any]) -> Seen:
        asked = self.env.unwrapped.call(self._masks) if self._masks else None

        def of_copy(copy: int) -> ByAgent:
            arrays = {n: x for n, x in infos.items() if not isinstance(x, Mapping) and n[0] != "_"}
            own = {name: x[copy] for name, x in arrays.items() if copy in _holders(infos, name)}
            if (masks := own.pop("action_mask", asked and asked[copy])) is None:
                return dict.fromkeys(self._names, own)
            return {name: {**own, "action_mask": x} for name, x in self._by_agent(masks).items()}

        return Seen(self._by_agent(observations), of_copy)

    def _by_agent(self, values: Any) -> dict[Any, Any]:
        return {name: values[key] for name, key in self._keys.items()} or {"agent_0": values}


def _name_of_first(vector: Any) -> str:
    if hasattr(vector, "envs"):
        return type(vector.envs[0].unwrapped).__name__
    with contextlib.closing(vector.env_fns[0]()) as spare:  # Its own are in other processes.
        return type(spare.unwrapped).__name__


def _holders(infos: Mapping[str, Any], name: str) -> Any:
    """The copies whose info has that entry."""
    if f"_{name}" in infos:
        return np.flatnonzero(infos[f"_{name}"])
    return range(len(infos[name])) if np.ndim(infos.get(name, 0)) else ()
