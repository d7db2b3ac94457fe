"""Pytrees in safetensors files, which hold arrays and JSON and never code."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
import safetensors
import safetensors.numpy

from ma2rl.core.errors import DamagedFileError, InputError
from ma2rl.core.paths import write_atomically
from ma2rl.core.trees import by_name
from ma2rl.store.migrations import Arrays, Expected

Tree = TypeVar("Tree")

METADATA_KEY = "ma2rl"


@dataclass(frozen=True)
class TensorFormat:
    kind: str
    version: int
    upgrades: Mapping[int, Callable[[Arrays, Expected], Arrays]]
    """From each earlier version to the next."""

    def write(
        self,
        path: Path,
        tree: Any,
        metadata: dict[str, Any],
        backup: Path | None = None,
        *,
        sync: bool = True,
    ) -> None:
        arrays = {name: np.array(leaf, order="C") for name, leaf in by_name(tree).items()}
        metadata = {"kind": self.kind, "format": self.version, **metadata}
        header = json.dumps(metadata | {"checksum": _checksum(metadata, arrays)})
        write_atomically(
            path, safetensors.numpy.save(arrays, {METADATA_KEY: header}), backup, sync=sync
        )

    def read_verified(self, path: Path) -> tuple[dict[str, Any], Arrays]:
        """The metadata and the arrays, as they were written."""
        metadata, arrays = self.read_metadata(path), _read_arrays(path)
        _verify(path, metadata, arrays)
        return metadata, arrays

    def read_metadata(self, path: Path) -> dict[str, Any]:
        try:
            with safetensors.safe_open(path, "np") as file:
                metadata = json.loads((file.metadata() or {}).get(METADATA_KEY, "{}"))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error}.") from error
        except (RecursionError, ValueError, safetensors.SafetensorError) as error:
            raise DamagedFileError(f"{path} is not a whole safetensors file: {error}.") from error
        if not isinstance(metadata, dict) or metadata.get("kind") != self.kind:
            raise InputError(f"{path} is a safetensors file, but not a ma2rl {self.kind}.")
        if metadata.get("format") not in (*self.upgrades, self.version):
            raise InputError(
                f"{path} has {self.kind} format {metadata.get('format')}, and this ma2rl reads "
                f"format {self.version}. Upgrade ma2rl."
            )
        return metadata

    def read_tree(self, path: Path, template: Tree) -> Tree:
        """The file's arrays, each checked against its place in `template`."""
        metadata, stored = self.read_metadata(path), _read_arrays(path)
        expected, arrays = by_name(template), stored
        for version in range(int(metadata["format"]), self.version):
            arrays = self.upgrades[version](arrays, expected)
        for name, like in expected.items():
            if name not in arrays:
                raise InputError(f"{path} lacks the array {name}.")
            if ((array := arrays[name]).shape, array.dtype) != (like.shape, like.dtype):
                raise InputError(
                    f"In {path}, {name} is {array.dtype}{list(array.shape)}, "
                    f"where {like.dtype}{list(like.shape)} is expected."
                )
        if strays := arrays.keys() - expected.keys():
            raise InputError(f"{path} has an array that does not belong: {min(strays)}.")
        _verify(path, metadata, stored)  # Last, since the checks above say more.
        tree: Tree = jax.tree.unflatten(jax.tree.structure(template), map(arrays.get, expected))
        return tree


def _verify(path: Path, metadata: dict[str, Any], arrays: Arrays) -> None:
    if metadata["format"] == 1 and "checksum" not in metadata:
        return
    if metadata.get("checksum") != _checksum(metadata, arrays):
        raise DamagedFileError(f"{path} is damaged: it does not match its checksum.")


def _checksum(metadata: dict[str, Any], arrays: Arrays) -> str:
    """SHA-256 of the rest of the metadata, and of each array's name, type, shape and bytes."""
    rest = {key: value for key, value in metadata.items() if key != "checksum"}
    digest = hashlib.sha256(json.dumps(rest).encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def _read_arrays(path: Path) -> Arrays:
    try:
        return safetensors.numpy.load_file(path)
    except (AttributeError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} holds an array of a type that NumPy lacks: {error}") from error
