"""A film as a GIF, or as one HTML file that needs no network."""

import base64
import html
import io
import json
import string
from importlib import resources

from PIL import Image, ImageOps

from ma2rl.core.digits import format_score
from ma2rl.replay.film import Film
from ma2rl.replay.gif import FIRST_MS, LAST_MS
from ma2rl.replay.traffic import traffic_page, traffic_pictures

STEP_MS = 80


def film_as_gif(film: Film) -> bytes:
    frames = list(film.frames.values())
    images = traffic_pictures(frames) if film.shows_traffic else list(map(_opened, frames))
    width, height = (max(sides) for sides in zip(*(each.size for each in images), strict=True))
    first, *rest = (
        ImageOps.expand(each, (0, 0, width - each.width, height - each.height), "white")
        for each in images
    )
    durations, file = [FIRST_MS, *[STEP_MS] * (len(rest) - 1), LAST_MS], io.BytesIO()
    first.save(file, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
    return file.getvalue()


def _opened(png: bytes) -> Image.Image:
    return Image.open(io.BytesIO(png))


def film_as_page(film: Film) -> bytes:
    if film.shows_traffic:
        return traffic_page(film.task, list(film.frames.values()))
    last, ending = max(film.frames), f", {film.ending}" if film.ending else ""
    frames = [
        {
            "picture": base64.b64encode(picture).decode(),
            "caption": f"Step {step:,} of {last:,}, return {format_score(film.returns[step])}"
            + ending * (step == last),
        }
        for step, picture in film.frames.items()
    ]
    page = resources.files(__package__).joinpath("film.html").read_text("utf-8")
    values = {"title": html.escape(film.task), "frames": json.dumps(frames), "step_ms": STEP_MS}
    return string.Template(page).substitute(values).encode()
