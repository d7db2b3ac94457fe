"""A recording as one HTML file, which needs no network."""

import base64
import dataclasses
import html
import json
import math
import string
import zlib
from collections.abc import Sequence
from importlib import resources
from typing import Any

import numpy as np

from ma2rl.core.digits import format_score
from ma2rl.replay.recording import Recording

# Joined in this order into one module, so they share their names. The last starts the page.
SCRIPTS = (
    *("episode", "elements", "view", "camera", "marks"),
    *("world", "panels", "deaths", "events", "legend", "playback", "gestures", "controls"),
)


def render_page(recording: Recording) -> bytes:
    style = _read("page.css")
    return filled_page("page.html", SCRIPTS, recording.task, _as_json(recording), style=style)


def filled_page(
    template: str, scripts: Sequence[str], title: str, episode: str, **more: str
) -> bytes:
    """`episode` is JSON, which the `scripts` draw."""
    page = string.Template(_read(template)).substitute(
        more,
        title=html.escape(title),
        script="\n".join(_read(f"scripts/{name}.js") for name in scripts),
        # As Base64, no name from the user can end the element that holds it.
        episode=base64.b64encode(zlib.compress(episode.encode())).decode(),
    )
    return page.encode()


def _read(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _as_json(recording: Recording) -> str:
    fields: dict[str, Any] = dataclasses.asdict(recording)
    fields["returns"] = [format_score(value) for value in recording.returns]
    fields["number_colours"] = [kind.number_colour for kind in recording.kinds]
    # A ten-thousandth of the picture is finer than a pixel.
    place_digits = max(0, 4 - math.floor(math.log10(recording.span)))
    digits = dict.fromkeys(
        ("places", "guesses", "doubts", "centre", "focus", "sight"), place_digits
    )
    for name, value in fields.items():
        if isinstance(value, np.ndarray) and value.ndim < 3:
            fields[name] = _listed(value, digits.get(name, 3))
        elif isinstance(value, np.ndarray):  # By frame, and then by the agent's number
            tables = _listed(value[:, recording.followed], digits.get(name, 3))
            fields[name] = [dict(zip(recording.followed, each, strict=True)) for each in tables]
    if recording.surroundings is not None:
        fields["surroundings"] = [_listed(each, place_digits) for each in recording.surroundings]
    return json.dumps(fields, separators=(",", ":"))


def _listed(values: np.ndarray, digits: int) -> Any:
    rounded = np.nan_to_num(values).astype(float).round(digits)
    return (rounded if values.dtype.kind == "f" else values.astype(int)).tolist()
