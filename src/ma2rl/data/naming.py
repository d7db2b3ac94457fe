"""A new shard's name, in a time that does not grow with the folder, whoever else is writing."""

import contextlib
import os
import re
import secrets
import threading
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from ma2rl.data.claims import claim, lock, release
from ma2rl.data.shards import NAME, numbered_shards, part_path, shard_paths, whole_path

# It names the newest shard. If it is missing or wrong, the folder is listed instead.
LATEST_FILE = ".latest"
LATEST_BYTES = 64

_among_threads = threading.Lock()


def number_of(name: str) -> int:
    return int(name.partition("-")[0])


def some_shard(folder: Path) -> Path | None:
    """It may be a part, which its writer is about to remove."""
    with _among_threads, contextlib.suppress(OSError), (folder / LATEST_FILE).open("rb") as latest:
        if path := _named_in(latest, folder):
            return path
    return next(iter(shard_paths(folder)), None)


def begin_shard(folder: Path, write_first_part: Callable[[str], None]) -> str:
    """Name a shard and claim it. The caller releases it."""
    with _among_threads, contextlib.ExitStack() as stack:
        latest = None
        with contextlib.suppress(OSError):  # It may be another user's.
            descriptor = os.open(folder / LATEST_FILE, os.O_RDWR | os.O_CREAT, 0o666)
            latest = stack.enter_context(os.fdopen(descriptor, "r+b", buffering=0))
            lock(latest)
        newest = _named_in(latest, folder) if latest else None
        earlier = [newest] if newest else numbered_shards(folder)
        number = max((number_of(path.name) + 1 for path in earlier), default=0)
        # Where locks do not work, two writers may take one number, but not one name.
        name = f"{number:06d}-{secrets.token_hex(8)}"
        try:
            claim(folder, name)
            write_first_part(name)
        except BaseException:
            release(folder, name)
            raise
        if latest:
            with contextlib.suppress(OSError):
                latest.seek(0)
                latest.write(name.encode().ljust(LATEST_BYTES))
        return name


def _named_in(latest: BinaryIO, folder: Path) -> Path | None:
    name = latest.read(LATEST_BYTES).decode(errors="replace").strip()
    paths = (part_path(folder, name, 0), whole_path(folder, name))  # In the order that they exist
    return next(filter(Path.exists, paths), None) if re.fullmatch(NAME, name) else None
