"""Any host library's environment, with the interface of PettingZoo's `ParallelEnv`."""

from typing import Any

from ma2rl.core.errors import InputError
from ma2rl.core.user_code import kinds_of
from ma2rl.envs.adapters.batches import as_batch
from ma2rl.envs.adapters.batches.first_copy import FirstCopy
from ma2rl.envs.adapters.dialects import dialect_of
from ma2rl.envs.adapters.gymnasium_team import GymnasiumTeam
from ma2rl.envs.adapters.rllib import RLlibTeam
from ma2rl.envs.adapters.turns import InTurns, TellingTurns
from ma2rl.envs.adapters.wrapper import layers

RLLIB = "ray.MultiAgentEnv"
TURN_BASED = "pettingzoo.turn_based_aec_to_parallel_wrapper"


def is_turn_based(env: Any) -> bool:
    return hasattr(type(env), "agent_iter")  # A wrapper passes on any name, and its type does not.


def as_parallel(task: str, env: Any) -> Any:
    if is_turn_based(env):
        return InTurns(task, env)
    if batch := as_batch(task, env):
        return FirstCopy(batch)
    if RLLIB in kinds_of(env):
        return RLlibTeam(task, env)
    if dialect := dialect_of(task, env):
        return GymnasiumTeam(dialect)
    if not all(callable(getattr(env, name, None)) for name in ("reset", "step", "action_space")):
        raise InputError(
            f"{task} makes an object of type {type(env).__name__}. A factory must return an "
            "environment of PettingZoo, Gymnasium, Gym, RLlib, PyMARL, VMAS, JaxMARL or Jumanji, "
            "or a ma2rl.Env."
        )
    converted = next((each for each in layers(env) if TURN_BASED in kinds_of(each)), None)
    return env if converted is None else TellingTurns(env, converted.aec_env)
