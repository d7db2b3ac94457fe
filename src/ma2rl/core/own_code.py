"""Whether this process runs ma2rl as its files have it, which a stored program relies on."""

import hashlib
import os
import time
from pathlib import Path

STORING_VARIABLE = "MA2RL_STORED_PROGRAMS"
PACKAGE = Path(__file__).parents[1]
IMPORTED_AT = time.time()

_alone = False


def set_alone(alone: bool) -> None:
    """The command is alone until it imports a user's code, which may patch ours."""
    global _alone
    _alone = alone


def switch(variable: str, *, default: bool) -> bool:
    value = os.environ.get(variable, "").strip().lower()
    return value not in ("0", "false", "off") if value else default


def fingerprint() -> str | None:
    """Of the package's source. None if what runs here may differ from it."""
    if not switch(STORING_VARIABLE, default=_alone):
        return None
    digest, files = hashlib.sha256(), sorted(PACKAGE.rglob("*.py"))
    for file in files:
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    # A copy may keep an old time of modification, but not of change.
    times = (max(each.st_mtime, each.st_ctime) for each in map(Path.stat, files))
    unedited = files and max(times) < IMPORTED_AT
    return digest.hexdigest() if unedited else None
