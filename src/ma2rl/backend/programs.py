"""Compiled programs, stored under all that went into them, so a later run need not trace them.

JAX's own cache goes by a program's text, and to write that text takes most of a warm start.
"""

import contextlib
import functools
import hashlib
import io
import os
import pickle
import sys
import types
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.stages import Compiled, Lowered
from jaxlib import xla_client

from ma2rl.backend import compilation_cache, runtime
from ma2rl.core import own_code

FOLDER = "programs"
MAX_STORED = 500
# Besides ours and Python's, the only code that a stored program may be made of.
LIBRARIES = ("jax", "jaxlib", "equinox", "optax", "numpy")
DIGEST_BYTES = 32


class Program:
    """`function`, jitted. It is stored if it is a partial of our own functions and values."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self._function, self._options = function, options
        self._compiled: dict[Any, Compiled] = {}

    def __call__(self, *arguments: Any) -> Any:
        if (signature := _signature(arguments)) not in self._compiled:
            self._compiled[signature] = self.lower(*arguments).compile()
        return self._compiled[signature](*arguments)

    def lower(self, *arguments: Any) -> "Lowered | _Found | _Wanted":
        """As in JAX, the result has `out_info`, and a `compile` that may run in another thread."""
        structure, kinds = _signature(arguments)
        path = _place(self._function, repr(self._options), structure, repr(kinds))
        if path and not compilation_cache.make_private(path.parent):
            path = None
        if path and (found := _load(path, arguments)):
            return _Found(found)
        if not (path and os.access(path.parent, os.W_OK)):
            lowered: Lowered = runtime.jit(self._function, **self._options).lower(*arguments)
            return lowered
        # What comes out of JAX's cache cannot be stored again, and a new name is not in there.
        renamed: Any = functools.partial(self._function)
        renamed.__name__ = name = f"stored_{uuid.uuid4().hex}"
        return _Wanted(runtime.jit(renamed, **self._options).lower(*arguments), name, path)


@dataclass(frozen=True)
class _Found:
    compiled: Compiled

    @property
    def out_info(self) -> Any:
        return self.compiled.out_info

    def compile(self) -> Compiled:
        return self.compiled


@dataclass(frozen=True)
class _Wanted:
    lowered: Lowered
    name: str
    path: Path

    @property
    def out_info(self) -> Any:
        return self.lowered.out_info

    def compile(self) -> Compiled:
        compiled = self.lowered.compile()
        compilation_cache.forget(f"jit_{self.name}")
        with contextlib.suppress(Exception):  # A full disk costs the next run only time.
            _store(self.path, compiled)
        return compiled


def _signature(arguments: Any) -> Any:
    """Kept cheap, since scoring a host simulator takes one at every step."""
    leaves, structure = jax.tree.flatten(arguments)
    return structure, tuple((np.shape(x), getattr(x, "dtype", type(x))) for x in leaves)


class _Describer(pickle.Pickler):
    """Pickle names code and does not hold it, so it refuses any whose version is not in the key."""

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, type | types.FunctionType):
            package = thing.__module__.partition(".")[0]
            if package not in ("ma2rl", *LIBRARIES, *sys.stdlib_module_names):
                raise pickle.PicklingError(f"{package} may change.")
        return NotImplemented


def _place(*description: Any) -> Path | None:
    """None for a program that cannot be told from every other."""
    config = dict(jax.config.values)
    cache = config.pop("jax_compilation_cache_dir")
    if not cache or "://" in cache or not config["jax_enable_compilation_cache"]:
        return None
    with contextlib.suppress(Exception):  # Any object may refuse to be pickled, in its own way.
        if code := own_code.fingerprint():
            key, devices = io.BytesIO(), jax.local_devices()
            loaded = [import_module(name).__version__ for name in LIBRARIES]
            versions = sys.version, loaded, devices[0].client.platform_version
            machine = xla_client.get_topology_for_devices(devices[:1]).fingerprint()
            options = repr(config), os.environ.get("XLA_FLAGS"), runtime.rewrites_wanted()
            describer = _Describer(key)
            describer.fast = True  # Equal values give equal bytes, even if they are one object.
            describer.dump((code, versions, machine, options, description))
            return Path(cache, FOLDER, hashlib.sha256(key.getvalue()).hexdigest())
    return None


def _load(path: Path, arguments: tuple[Any, ...]) -> Compiled | None:
    """None for an entry that is missing, damaged or refused, which is then written anew."""
    with contextlib.suppress(Exception), path.open("rb") as file:
        # Unpickling runs code. The open file is asked, since a path can change hands.
        if not compilation_cache.is_trusted(os.fstat(file.fileno())):
            return None
        stored = file.read()
        digest, content = stored[:DIGEST_BYTES], stored[DIGEST_BYTES:]
        if digest == hashlib.sha256(content).digest():
            executable, count, results = pickle.loads(content)
            given, returned = map(jax.tree.structure, ((arguments, {}), results))
            devices = jax.local_devices()[:count]
            return deserialize_and_load(executable, given, returned, execution_devices=devices)
    return None


def _store(path: Path, compiled: Compiled) -> None:
    if not own_code.fingerprint():  # A file was edited while the program was traced.
        return
    devices = compiled.runtime_executable().local_devices()  # type: ignore[union-attr]
    # A tree of zeros, since the structure of an Equinox module does not survive pickling.
    results = jax.tree.map(lambda _: 0, compiled.out_info)
    content = pickle.dumps((serialize(compiled)[0], len(devices), results))
    path.unlink(missing_ok=True)  # An entry that was refused would keep its owner and mode.
    path.touch(0o600)
    path.write_bytes(hashlib.sha256(content).digest() + content)  # The digest tells a torn write.
    for old in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-MAX_STORED]:
        old.unlink()
