"""What earlier formats meant, in today's terms. Files are upgraded as they are read."""

import math
import re
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]
Expected = Mapping[str, Any]
"""By name, something with the shape and type that today's format has."""

# What each format did by default, where today's default is another.
IMPLIED_BY_FORMAT_2 = {
    "agent_ids": False,
    "stagger": False,
    "neighbours": 0,
    "credit": "team",
}
IMPLIED_BY_FORMAT_1 = IMPLIED_BY_FORMAT_2 | {
    "tracks": False,
    "hidden_norm": False,
    "scale_features": False,
    "truncation": "bootstrap",
    "centre_rewards": False,
    "breakout": False,
}
# And for one algorithm alone.
IMPLIED_FOR_PQN = {"duelling": False}
# Nor had format 1 these, whose defaults do what it did.
LATER_SETTINGS = (
    *("eval_sample", "reward", "team", "opponent"),
    *("data", "imitation", "imitation_temperature", "imitation_weight"),
)
# Format 2 had these, for mechanisms that have gone.
REMOVED_SETTINGS = ("held_noise", "squad")
# Format 1's value normaliser never used a smaller variance.
FORMAT_1_MIN_VARIANCE = 0.01
# The arrays that format 2 lacked.
ADDED_TO_SCALING = (".tail", ".own_origin", ".own_gain")
TEAM_WEIGHTS = ".critic.team"
NEW_IN_CHECKPOINT = re.compile(
    r"^\d+\.(key|updates|runners|earned|breakout\.(kept|shaped)|learner\.filter_optimisers"
    r"|statistics\.\d+\.(?!levels\.(?!size))|learner\.advantages\.\d+\.(memory|deviation))"
)
# Of the names that began with "learner."
RENAMED_IN_CHECKPOINT = (
    (r"optimisers.0.1", "learner.optimisers.actor"),
    (r"optimisers.1.1", "learner.optimisers.critic"),
    (r"histories.(\d+).normaliser.reward_origin", r"statistics.\1.mean_reward"),
    (r"histories.(\d+).(longest|levels)", r"statistics.\1.\2"),
    (r"histories.(\d+).lesson", r"learner.advantages.\1.deviation"),
    (r"histories", "learner.advantages"),
    (r"scaling", "scaling"),
)


def upgraded_settings(values: Mapping[str, Any], version: int, algo: str = "") -> dict[str, Any]:
    """`algo` is for `values` that do not name it."""
    implied: dict[int, Any] = {1: IMPLIED_BY_FORMAT_1, 2: IMPLIED_BY_FORMAT_2}
    own = IMPLIED_FOR_PQN if version < 3 and values.get("algo", algo) == "pqn-vdn" else {}
    return {**implied.get(version, {}), **own, **without_removed_settings(values)}


def without_removed_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """A study that compares several values of one keeps it, and so is refused."""
    return {
        name: value
        for name, value in values.items()
        if name.replace("-", "_") not in REMOVED_SETTINGS or isinstance(value, list)
    }


def upgraded_architecture(
    algo: str, values: Mapping[str, Any], version: int, known: Container[str]
) -> Mapping[str, Any]:
    """A policy of format 1 stored every algorithm's settings."""
    if version > 2:
        return values
    upgraded = upgraded_settings(values, version, algo)
    return {name: value for name, value in upgraded.items() if name in known}


def fine_tunes_keep_sides(version: int) -> bool:
    """Whether a study's fine-tunes take their source's `team` and `reward`."""
    return version > 2


def format_1_defaults(task: str, algo: str) -> dict[str, Any]:
    """Where its `default` preset differs from today's, for a run whose first task is `task`."""
    spread = task.partition(":")[0].strip() == "spread"
    discounts = (
        {"gamma": 0.9, "gae_lambda": 0.85} if spread else {"gamma": 0.99, "gae_lambda": 0.95}
    )
    return IMPLIED_BY_FORMAT_1 | discounts | ({"learning_rate": 8e-3} if algo == "asn" else {})


def policy_from_format_1(arrays: Arrays, expected: Expected) -> Arrays:
    """The value normaliser now belongs to a run. A critic's clock has no effect while it is 0."""
    kept = {name: array for name, array in arrays.items() if not name.startswith("normaliser.")}
    return _zeros(expected, ".clock") | kept


def checkpoint_from_format_1(arrays: Arrays, expected: Expected) -> Arrays:
    """Each task gets a copy of the one value normaliser, and new state starts at zero."""
    upgraded = {name[2:]: zeros for name, zeros in _zeros(expected, ".clock").items()}
    clock_weights = sum(array.size for array in upgraded.values())
    for name, array in arrays.items():
        if name.startswith("learner.normaliser."):
            if name.endswith(".variance"):
                array = np.maximum(array, np.float32(FORMAT_1_MIN_VARIANCE))
            for copy, zeros in _zeros(expected, name.removeprefix("learner")).items():
                upgraded[copy[2:].replace("advantages", "histories")] = zeros + array
        elif name in ("learner.optimisers.1.1.mu", "learner.optimisers.1.1.nu"):
            upgraded[name] = np.pad(array, (0, clock_weights))  # They are the critic's last.
        else:
            upgraded[name] = array
    return upgraded


def policy_from_format_2(arrays: Arrays, expected: Expected) -> Arrays:
    """Inputs were cut at the bound, and row 0 was scaled as the others are.

    A flat critic did not pool over the team, which has no effect while those weights are 0.
    """
    scalings = {name: like for name, like in expected.items() if "scaling." in name}
    return _zeros(scalings, *ADDED_TO_SCALING) | _zeros(expected, TEAM_WEIGHTS) | arrays


def checkpoint_from_format_2(arrays: Arrays, expected: Expected) -> Arrays:
    """All that was learned is kept. The episodes under way start again."""
    upgraded = _zeros(expected, *filter(NEW_IN_CHECKPOINT.search, expected))
    for old, array in arrays.items():
        kin = re.match(r"kin\.(\d+)\.", old)
        family, name = (int(kin[1]) + 1, old[kin.end() :]) if kin else (0, old)
        if name.startswith(("slots.", "carries.")):
            continue
        for pattern, replacement in RENAMED_IN_CHECKPOINT:
            name = re.sub(f"^learner.{pattern}", replacement, name)
        team = expected.get(f"{family}.learner.networks{TEAM_WEIGHTS}")
        if team is not None and re.fullmatch(r"learner.optimisers.critic.[mn]u", name):
            array = np.pad(array, (0, math.prod(team.shape)))  # They are the critic's last.
        upgraded[f"{family}.{name}"] = array
        if name.endswith(".normaliser.weight"):  # The mean reward shared it.
            upgraded[f"{family}.statistics.{name.split('.')[2]}.weight"] = array
        if name == "breakout.spread":
            upgraded[f"{family}.breakout.deviation"] = upgraded.pop(f"{family}.{name}")
    return policy_from_format_2(upgraded, expected)


def _zeros(expected: Expected, *endings: str) -> Arrays:
    return {
        name: np.zeros(like.shape, like.dtype)
        for name, like in expected.items()
        if name.endswith(endings)
    }
