"""`policy.safetensors`: actor, critic and value normaliser, with their blueprint as JSON."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from ma2rl.errors import InputError
from ma2rl.policy.policy import Blueprint, Policy
from ma2rl.policy.tensors import TensorFormat
from ma2rl.settings import ModelSettings, checked
from ma2rl.types import Geometry, Layout, Size

POLICY_FILE = "policy.safetensors"
POLICY_FORMAT = TensorFormat("policy", version=1)


def save_policy(policy: Policy, path: Path) -> None:
    metadata = dataclasses.asdict(policy.blueprint) | {"size": policy.blueprint.size._asdict()}
    POLICY_FORMAT.write(path, _arrays(policy), metadata)


def load_policy(source: str | os.PathLike[str]) -> Policy:
    """The policy in a run folder or a `.safetensors` file."""
    path = _locate(source)
    template = Policy.untrained(read_blueprint(path))
    arrays = POLICY_FORMAT.read_tree(path, _arrays(template))
    return Policy(template.blueprint, **arrays)


def read_blueprint(source: str | os.PathLike[str]) -> Blueprint:
    path = _locate(source)
    metadata = POLICY_FORMAT.read_metadata(path)
    try:
        return _blueprint(metadata)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} does not describe a policy that this ma2rl knows: {error}"
        ) from error


def _locate(source: str | os.PathLike[str]) -> Path:
    path = Path(source).expanduser()
    if path.is_dir():
        path /= POLICY_FILE
    if not path.exists():
        raise InputError(f"There is no policy at {path}. Name a run folder or a .safetensors file.")
    return path


def _arrays(policy: Policy) -> dict[str, Any]:
    return {"networks": policy.networks, "normaliser": policy.normaliser}


def _blueprint(metadata: dict[str, Any]) -> Blueprint:
    def with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
        return {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}

    layout = with_tuples(metadata["layout"])
    if layout["geometry"] is not None:
        layout["geometry"] = Geometry(**with_tuples(layout["geometry"]))
    model = ModelSettings(**checked(metadata["model"]))
    return Blueprint(metadata["algo"], model, Layout(**layout), Size(**metadata["size"]))
