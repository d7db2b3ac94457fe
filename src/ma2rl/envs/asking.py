"""Asking a user's function for a team's actions."""

from typing import Any

import numpy as np
from jaxtyping import Bool

from ma2rl.core.bots import Bot, BotFunction
from ma2rl.core.errors import InputError
from ma2rl.core.spaces import Discrete, allows
from ma2rl.core.trees import take
from ma2rl.core.types import Layout
from ma2rl.core.user_code import blaming
from ma2rl.envs.adapters.team_actions import Agent, TeamActions, named
from ma2rl.envs.records import blank_codes

# In half ranges. A controller or its noise overshoots a bound, but further off it has other units.
MAX_OVERSHOOT = 10.0


def blamed(bot: Bot) -> BotFunction:
    """Its function, whose failures are told in the user's own lines."""
    who = f"The function {bot.name}"
    with blaming(who, "to import", InputError):
        function = bot.find()

    def call(agent: Agent, observation: Any) -> Any:
        with blaming(who, f"for {named(agent)}"):
            return function(agent, observation)

    return call


def ask_with_rows(function: BotFunction, layout: Layout, seen: Any) -> np.ndarray:
    """On a task of our own kind, it gets each living agent's observation as the contract has it."""
    agents = [f"agent_{slot}" for slot in range(len(seen.alive))]
    space = layout.action_space or Discrete(seen.action_mask.shape[-1])
    actions = TeamActions(layout.family, dict.fromkeys(agents, space))
    keys = "entities", "visible", "present", "target_rows", "action_mask"
    arrays = {key: getattr(seen, key) for key in keys} | seen.images
    arrays |= {} if seen.ids is None else {"ids": seen.ids}
    codes = blank_codes(layout, len(agents))
    for slot in np.flatnonzero(seen.alive):
        action = function(agents[slot], take(arrays, slot))
        codes[slot] = checked_code(actions, agents[slot], action, seen.action_mask[slot])
    return codes


def checked_code(
    actions: TeamActions, agent: Agent, action: Any, legal: Bool[np.ndarray, " option"]
) -> np.ndarray:
    """A real action that overshoots a bound counts as that bound."""
    chosen = f"The function chose {action!r} for {named(agent)}"
    try:
        code = actions.code(agent, action, MAX_OVERSHOOT)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{chosen}, and an action is {actions.own_space(agent)}.") from error
    if not allows(actions.space, legal, np.atleast_1d(code)):
        raise InputError(f"{chosen}, which its action_mask forbids.")
    return code
