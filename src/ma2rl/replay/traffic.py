"""An episode of traffic signals, as a page that can be zoomed, or as pictures for a GIF."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ma2rl.replay.page import filled_page
from ma2rl.signals.programs import PERMISSIVE, rank
from ma2rl.signals.scenery import Scenery, Snapshot

SIDE, OVERSAMPLING, CAPTION_HEIGHT = 640, 2, 28
LANE_METRES, MARGIN_METRES = 3.2, 150
COLOURS = {"street": "#c5ccd4", "moving": "#0072b2", "halted": "#1c2128"}
COLOURS |= {"G": "#12a150", "y": "#f0b400", "r": "#d92d20"}


def traffic_page(task: str, snapshots: Sequence[Snapshot]) -> bytes:
    scenery = snapshots[0].scenery

    def decimetres(places: np.ndarray) -> Any:
        return (10 * places).round().astype(int).ravel().tolist()

    episode = {
        "bounds": decimetres(_bounds(scenery)),
        "lanes": list(map(decimetres, scenery.lanes)),
        "lights": [
            x._asdict() | {"way": decimetres(x.way), "lamp": decimetres(x.lamp)}
            for x in scenery.lights
        ],
        "signals": scenery.signals,
        "frames": [
            {
                "caption": _caption(each),
                "states": ["".join(map(_colour, state)) for state in each.states],
                "moving": decimetres(each.vehicles[~each.halted]),
                "halted": decimetres(each.vehicles[each.halted]),
            }
            for each in snapshots
        ],
    }
    return filled_page("traffic.html", ["traffic"], task, json.dumps(episode))


def traffic_pictures(snapshots: Sequence[Snapshot]) -> list[Image.Image]:
    scenery = snapshots[0].scenery
    low, high = _bounds(scenery)
    scale = OVERSAMPLING * SIDE / (high - low).max()
    width, radius = max(round(LANE_METRES * scale), 2), max(1.5 * scale, 2.5)

    def pixels(places: np.ndarray) -> list[tuple[float, float]]:
        return list(map(tuple, (places - [low[0], high[1]]) * [scale, -scale]))

    streets = Image.new("RGB", tuple(((high - low) * scale).astype(int)), "white")
    for lane in scenery.lanes:
        ImageDraw.Draw(streets).line(pixels(lane), COLOURS["street"], width)

    def picture(snapshot: Snapshot) -> Image.Image:
        pen = ImageDraw.Draw(image := streets.copy())
        for way, lamp, signal, link, _ in scenery.lights:
            if (colour := _colour(snapshot.states[signal][link])) == "r":
                pen.circle(pixels(lamp[None])[0], radius, COLOURS["r"])
            else:
                pen.line(pixels(way), COLOURS[colour], width)
        for place, halted in zip(pixels(snapshot.vehicles), snapshot.halted, strict=True):
            pen.circle(place, radius, COLOURS["halted" if halted else "moving"])
        image = image.reduce(OVERSAMPLING)
        framed = Image.new("RGB", (SIDE, image.height + CAPTION_HEIGHT), "white")
        framed.paste(image, ((SIDE - image.width) // 2, CAPTION_HEIGHT))
        font = ImageFont.load_default(15)
        ImageDraw.Draw(framed).text((8, 5), _caption(snapshot), COLOURS["halted"], font)
        return framed

    return list(map(picture, snapshots))


def _bounds(scenery: Scenery) -> np.ndarray:
    """Two corners around the signals. A network may go on far beyond them."""
    places = np.vstack([each.way for each in scenery.lights])
    return np.array([places.min(0) - MARGIN_METRES, places.max(0) + MARGIN_METRES])


def _colour(letter: str) -> str:
    return "y" if letter in "yY" else "G" if rank(letter) >= PERMISSIVE else "r"


def _caption(snapshot: Snapshot) -> str:
    minutes, seconds = divmod(round(snapshot.seconds), 60)
    halted = int(snapshot.halted.sum())
    counts = f"{len(snapshot.halted) - halted:,} moving, {halted:,} halted"
    return f"{minutes}:{seconds:02} · {counts}, {snapshot.outside:,} waiting to enter"
