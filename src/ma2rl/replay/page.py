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

from ma2rl.core.digits import format_score
from ma2rl.replay.recording import Recording

# Joined in this order into one module, so they share their names. The last starts the page.
SCRIPTS = (
    *("episode", "elements", "view", "camera", "marks"),
    *("world", "panels", "deaths", "legend", "playback", "gestures", "controls"),
)


def render_page(recording: Recording) -> bytes:
    def read(name: str) -> str:
        return resources.files(__package__).joinpath(name).read_text("utf-8")

    page = string.Template(read("page.html")).substitute(
        title=html.escape(recording.task),
        style=read("page.css"),
        script="\n".join(read(f"scripts/{name}.js") for name in SCRIPTS),
        # As Base64, no name from the user can end the element that holds it.
        episode=base64.b64encode(zlib.compress(_as_json(recording).encode())).decode(),
    )
    return page.encode()


def _as_json(recording: Recording) -> str:
    fields: dict[str, Any] = dataclasses.asdict(recording)
    fields["returns"] = [format_score(value) for value in recording.returns]
    fields["number_colours"] = [kind.number_colour for kind in recording.kinds]
    # A ten-thousandth of the picture is finer than a pixel.
    place_digits = max(0, 4 - math.floor(math.log10(recording.span)))
    digits = dict.fromkeys(("places", "guesses", "doubts", "centre", "sight"), place_digits)
    for name, value in fields.items():
        if isinstance(value, np.ndarray):
            rounded = np.nan_to_num(value).astype(float).round(digits.get(name, 3))
            fields[name] = (rounded if value.dtype.kind == "f" else value.astype(int)).tolist()
    return json.dumps(fields, separators=(",", ":"))
