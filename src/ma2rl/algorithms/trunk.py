"""The layers that families share. Each has its own to read its rows and to score its actions."""

from typing import Any

import jax
import numpy as np

from ma2rl.algorithms.critics import EntityCritic
from ma2rl.algorithms.ma2rl import ActionDecoder
from ma2rl.core.network import ActorCritic
from ma2rl.core.trees import by_name, leaf_name

DECODER = "actor.action_decoder."
SHARED = (
    *(DECODER + name for name in ("own_query", "skill_query", "hidden", "further_rounds")),
    *("critic." + name for name in ("query", "hidden", "further_rounds", "value", "clock")),
)


def has_trunk(networks: ActorCritic) -> bool:
    decoder = getattr(networks.actor, "action_decoder", None)
    return isinstance(decoder, ActionDecoder) and isinstance(networks.critic, EntityCritic)


def with_trunk(networks: ActorCritic, donor: ActorCritic) -> ActorCritic:
    """On the host. Weights may have a leading seed axis."""
    given = by_name(donor)
    *_, width, joined = given["critic.query.weight"].shape
    # A hidden layer reads the own row and the heads. Its further inputs depend on the family.
    common = {
        DECODER + "hidden.weight": 2 * width + joined,
        "critic.hidden.weight": width + joined,
    }

    def chosen(path: Any, own: Any) -> Any:
        if (name := leaf_name(path)) in common:
            ours, theirs, count = np.asarray(own), np.asarray(given[name]), common[name]
            return np.concatenate([theirs[..., :count, :], ours[..., count:, :]], axis=-2)
        return np.asarray(given[name]) if name.startswith(SHARED) else own

    result: ActorCritic = jax.tree.map_with_path(chosen, networks)
    return result
