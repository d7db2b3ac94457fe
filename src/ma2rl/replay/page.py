"""A recording as one HTML file, which needs no network."""

import base64
import dataclasses
import html
import json
import math
import string
import zlib
from importlib import resources
from typing import Any

import numpy as np

from ma2rl.replay.recording import Recording


def render_page(recording: Recording) -> bytes:
    def read(name: str) -> str:
        return resources.files(__package__).joinpath(name).read_text("utf-8")

    page = string.Template(read("page.html")).substitute(
        title=html.escape(recording.task),
        style=read("page.css"),
        script=read("page.js"),
        # As Base64, no name from the user can end the element that holds it.
        episode=base64.b64encode(zlib.compress(_as_json(recording).encode())).decode(),
    )
    return page.encode()


def _as_json(recording: Recording) -> str:
    fields: dict[str, Any] = dataclasses.asdict(recording)
    # A ten-thousandth of the picture is finer than a pixel.
    place_digits = max(0, 4 - math.floor(math.log10(recording.span)))
    digits = dict.fromkeys(("places", "guesses", "centre", "sight"), place_digits) | {"returns": 6}
    for name, value in fields.items():
        if isinstance(value, np.ndarray):
            rounded = np.nan_to_num(value).astype(float).round(digits.get(name, 3))
            fields[name] = (rounded if value.dtype.kind == "f" else value.astype(int)).tolist()
    return json.dumps(fields, separators=(",", ":"))
