"""What earlier formats meant, in today's terms. Files are upgraded as they are read."""

from collections.abc import Container, Mapping
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]
Expected = Mapping[str, Any]
"""By name, something with the shape and type that today's format has."""

# Each format lacked these settings, and behaved as they say.
IMPLIED_BY_FORMAT_2 = {"agent_ids": False}
IMPLIED_BY_FORMAT_1 = IMPLIED_BY_FORMAT_2 | {
    "tracks": False,
    "hidden_norm": False,
    "scale_features": False,
    "truncation": "bootstrap",
    "centre_rewards": False,
    "held_noise": 0.0,
    "squad": 0,
    "breakout": False,
}
# Nor had format 1 these, whose defaults do what it did.
LATER_SETTINGS = (
    *("eval_sample", "reward", "team", "opponent"),
    *("data", "imitation", "imitation_temperature", "imitation_weight"),
)
# Its value normaliser never used a smaller variance.
FORMAT_1_MIN_VARIANCE = 0.01
# The arrays that format 2 lacked.
ADDED_TO_SCALING = (".tail", ".own_origin", ".own_gain")


def upgraded_settings(values: Mapping[str, Any], version: int) -> dict[str, Any]:
    implied: dict[int, Any] = {1: IMPLIED_BY_FORMAT_1, 2: IMPLIED_BY_FORMAT_2}
    return {**implied.get(version, {}), **values}


def upgraded_architecture(
    values: Mapping[str, Any], version: int, known: Container[str]
) -> Mapping[str, Any]:
    """A policy of format 1 stored every algorithm's settings."""
    if version > 1:
        return values
    return {name: x for name, x in upgraded_settings(values, version).items() if name in known}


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
    upgraded = _zeros(expected, ".clock", ".elapsed", ".longest", ".lesson", ".reward_origin")
    clock_weights = sum(array.size for array in _zeros(expected, ".clock").values())
    for name, array in arrays.items():
        if name.startswith("learner.normaliser."):
            if name.endswith(".variance"):
                array = np.maximum(array, np.float32(FORMAT_1_MIN_VARIANCE))
            copies = _zeros(expected, name.removeprefix("learner"))
            upgraded |= {copy: zeros + array for copy, zeros in copies.items()}
        elif name in ("learner.optimisers.1.1.mu", "learner.optimisers.1.1.nu"):
            upgraded[name] = np.pad(array, (0, clock_weights))  # They are the critic's last.
        elif array.dtype == np.uint32 and name in expected and array.ndim:
            # A key in a user's state had four words, and the standard kind has two.
            upgraded[name] = array[..., : expected[name].shape[-1]]
        else:
            upgraded[name] = array
    return upgraded


def scaling_from_format_2(arrays: Arrays, expected: Expected) -> Arrays:
    """Inputs were cut at the bound, and row 0 was scaled as the others are."""
    scalings = {name: like for name, like in expected.items() if "scaling." in name}
    return _zeros(scalings, *ADDED_TO_SCALING) | arrays


def checkpoint_from_format_2(arrays: Arrays, expected: Expected) -> Arrays:
    """Nor did a breakout keep a policy to fall back on."""
    added = (name for name in expected if "breakout.kept" in name or "breakout.shaped" in name)
    return _zeros(expected, *added) | scaling_from_format_2(arrays, expected)


def _zeros(expected: Expected, *endings: str) -> Arrays:
    return {
        name: np.zeros(like.shape, like.dtype)
        for name, like in expected.items()
        if name.endswith(endings)
    }
