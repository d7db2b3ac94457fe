"""Gymnasium's interface and two older ones. In each, a team's values come as a list."""

import abc
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from ma2rl.core.errors import InputError
from ma2rl.core.user_code import kinds_of
from ma2rl.envs.adapters.observation_spaces import kind_of

Reset = tuple[Any, Any]
"""An observation and an info."""
Stepped = tuple[Any, Any, Any, Any, Any]
"""An observation, a reward, terminated, truncated and an info."""


class Dialect(abc.ABC):
    """It turns an environment's answers into Gymnasium's."""

    library: str

    def __init__(self, task: str, env: Any) -> None:
        self.task, self.env = task, env

    def spaces(self) -> tuple[Any, Any]:
        """Of observations and of actions."""
        return self.env.observation_space, self.env.action_space

    @abc.abstractmethod
    def reset(self, seed: int | None, options: Any) -> Any:
        """The environment's own answer."""

    @abc.abstractmethod
    def after_reset(self, answer: Any) -> Reset: ...

    @abc.abstractmethod
    def after_step(self, answer: Any) -> Stepped: ...

    def checked(self, method: str, answer: Any, *names: str) -> Any:
        if not isinstance(answer, tuple) or len(answer) != len(names):
            raise InputError(f"In {self.task}, {method}() must return {', '.join(names)}.")
        return answer


def dialect_of(task: str, env: Any) -> Dialect | None:
    acted = getattr(env, "action_space", None)
    # A method is PettingZoo's way, and some of its environments inherit from both.
    if "gymnasium.Env" in kinds_of(env) and not callable(acted):
        return Gymnasium(task, env)
    asked = all(callable(getattr(env, name, None)) for name in ("get_env_info", "get_obs"))
    if asked and "gym.Env" not in kinds_of(env):
        return PyMarl(task, env)
    stepped = all(callable(getattr(env, name, None)) for name in ("reset", "step"))
    declared = acted is not None and not callable(acted) and hasattr(env, "observation_space")
    return OldGym(task, env) if stepped and declared else None


class Gymnasium(Dialect):
    library = "Gymnasium"

    def reset(self, seed: int | None, options: Any) -> Any:
        return self.env.reset(seed=seed, **({} if options is None else {"options": options}))

    def after_reset(self, answer: Any) -> Reset:
        reset: Reset = self.checked("reset", answer, "observation", "info")
        return reset

    def after_step(self, answer: Any) -> Stepped:
        names = "observation", "reward", "terminated", "truncated", "info"
        stepped: Stepped = self.checked("step", answer, *names)
        return stepped


class OldGym(Dialect):
    """Gym of any version, or a class with its methods. Versions differ in what they return."""

    library = "Gym"

    def reset(self, seed: int | None, options: Any) -> Any:
        return _seeded_reset(self.env, seed)

    def after_reset(self, answer: Any) -> Reset:
        pair = isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], Mapping)
        listed = kind_of(self.env.observation_space) == "Tuple"
        two_agents = pair and listed and isinstance(answer[0], Mapping)
        return answer if pair and not two_agents else (answer, {})

    def after_step(self, answer: Any) -> Stepped:
        if isinstance(answer, tuple) and len(answer) == 5:
            return answer
        observation, reward, done, info = self.checked(
            "step", answer, "observation", "reward", "done", "info"
        )
        cut = isinstance(info, Mapping) and bool(info.get("TimeLimit.truncated"))
        return observation, reward, *((False, done) if cut else (done, False)), info


class PyMarl(Dialect):
    """The `MultiAgentEnv` of PyMARL and its forks. It is asked for its observations."""

    library = "PyMARL"

    def __init__(self, task: str, env: Any) -> None:
        super().__init__(task, env)
        self._facts, self._steps = env.get_env_info(), 0

    def spaces(self) -> tuple[Any, Any]:
        from gymnasium.spaces import Box, Discrete

        facts = self._facts
        observed = Box(-np.inf, np.inf, tuple(map(int, np.atleast_1d(facts["obs_shape"]))))
        return [observed] * facts["n_agents"], [Discrete(facts["n_actions"])] * facts["n_agents"]

    def reset(self, seed: int | None, options: Any) -> Any:
        return _seeded_reset(self.env, seed)

    def after_reset(self, answer: Any) -> Reset:
        self._steps = 0
        return self.env.get_obs(), {}

    def after_step(self, answer: Any) -> Stepped:
        self._steps += 1
        if isinstance(answer, tuple) and len(answer) == 5:  # As in EPyMARL
            _, reward, terminated, truncated, info = answer
        else:
            reward, done, info = self.checked("step", answer, "reward", "terminated", "info")
            truncated = bool(info.get("episode_limit"))
            terminated = done and not truncated
        truncated = truncated or self._steps >= (self._facts.get("episode_limit") or np.inf)
        verdict = {"won": info["battle_won"]} if "battle_won" in info else {}
        return self.env.get_obs(), reward, terminated, truncated, {**info, **verdict}


def _seeded_reset(env: Any, seed: int | None) -> Any:
    if "seed" in inspect.signature(getattr(env, "unwrapped", env).reset).parameters:
        return env.reset(seed=seed)
    seeding = getattr(env, "seed", None)
    if callable(seeding) and inspect.signature(seeding).parameters:  # PyMARL's only tells it.
        seeding(seed)
    return env.reset()
