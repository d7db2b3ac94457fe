"""A recording as a small GIF: the team's paths and, where things are hidden, one agent's view."""

import io
import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageDraw, ImageFont

from ma2rl.replay.recording import Recording

SIDE = 420
CAPTION_LINE = 22
KEY_COLUMNS = 3
# Pillow draws without smoothing, so frames are drawn this many times larger, then shrunk.
OVERSAMPLING = 3
COLOURS = 64
MAX_FRAMES = 500
STEP_MS, FIRST_MS, LAST_MS = 120, 700, 1400
TRAIL_STEPS = 12
INK, QUIET, GROUND, TRAIL = "#1c2128", "#59626d", "#eef1f4", "#b5d3e6"
GUESS, TARGET = "#a42cc7", "#d92d20"

Item = TypeVar("Item")
Points = Float[np.ndarray, "*batch 2"]


def render_gif(recording: Recording) -> bytes:
    # Once every agent is out, no table is left to draw the world from.
    shown = np.flatnonzero(recording.alive.any(1)).tolist()
    key = _key(recording)
    images = [_Frame(recording, frame).image(key) for frame in _thinned(shown, MAX_FRAMES)]
    # One palette for all, or flat colours would flicker.
    sample = Image.fromarray(np.vstack([np.asarray(each) for each in _thinned(images, 10)]))
    palette = sample.quantize(COLOURS, Image.Quantize.MAXCOVERAGE, kmeans=1)
    first, *rest = (image.quantize(palette=palette, dither=Image.Dither.NONE) for image in images)
    file = io.BytesIO()
    durations = [FIRST_MS, *[STEP_MS] * len(rest)]
    durations[-1] = LAST_MS
    first.save(file, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
    return file.getvalue()


def _thinned(items: Sequence[Item], most: int) -> Sequence[Item]:
    return items[:: math.ceil(len(items) / most)]


def _key(recording: Recording) -> Image.Image:
    """A band that names each kind of entity."""
    kinds = [recording.kinds[index] for index in recording.listed_kinds]
    side, unit = SIDE * OVERSAMPLING, 5 * OVERSAMPLING
    width, height = side / KEY_COLUMNS, CAPTION_LINE * OVERSAMPLING
    lines = max(1, math.ceil(len(kinds) / KEY_COLUMNS))
    band = Image.new("RGB", (side, lines * height), "white")
    pen, font = ImageDraw.Draw(band), ImageFont.load_default(13 * OVERSAMPLING)
    for place, kind in enumerate(kinds):
        line, column = divmod(place, KEY_COLUMNS)
        point = np.array([3 * unit + column * width, (line + 0.6) * height])
        pen.polygon((point + unit * np.array(kind.outline)).ravel().tolist(), kind.colour)
        pen.text((point[0] + 2 * unit, point[1]), kind.name, QUIET, font, anchor="lm")
    return band.reduce(OVERSAMPLING)


class _Frame:
    def __init__(self, recording: Recording, frame: int) -> None:
        self._recording, self._frame = recording, frame
        self._side = SIDE * OVERSAMPLING
        self._radius = self._side * recording.radius
        self._hides = bool(recording.unseen[recording.alive].any())
        alive = recording.alive[frame]
        self._following = self._hides and bool(alive[recording.agent])
        self._at = frame, recording.agent if alive[recording.agent] else int(alive.argmax())

    def image(self, key: Image.Image) -> Image.Image:
        recording = self._recording
        limited = self._following and recording.sight is not None
        world = Image.new("RGB", (self._side, self._side), GROUND if limited else "white")
        pen = ImageDraw.Draw(world)
        points = self._points(recording.places[self._at])
        if limited and recording.sight is not None:
            reach = self._side * recording.sight[self._at] / recording.span
            pen.circle(points[0], min(reach, 2 * self._side), fill="white")
        self._draw_paths(pen)
        self._draw_unlisted_agents(pen, points)
        self._draw_entities(pen, points)
        if self._following and self._frame < len(recording.actions):
            self._draw_guesses(pen)

        captions = self._captions()
        top = SIDE + key.height
        image = Image.new("RGB", (SIDE, top + CAPTION_LINE * len(captions) + 8), "white")
        image.paste(world.reduce(OVERSAMPLING))
        image.paste(key, (0, SIDE))
        pen, font = ImageDraw.Draw(image), ImageFont.load_default(14)
        for line, (left, right) in enumerate(captions):
            y = top + CAPTION_LINE * (line + 1) - 4
            pen.text((10, y), left, QUIET if line else INK, font, anchor="ls")
            pen.text((SIDE - 10, y), right, QUIET, font, anchor="rs")
        pen.rectangle((0, 0, image.width - 1, image.height - 1), outline="#d8dde3")
        return image

    def _points(self, places: Points) -> Points:
        shares = (places - self._recording.centre) / self._recording.span * [1, -1]
        return np.asarray(self._side * (0.5 + shares))

    def _draw_paths(self, pen: ImageDraw.ImageDraw) -> None:
        """Each agent's trail, and a line to the target of its action."""
        recording, frame = self._recording, self._frame
        if recording.egocentric:
            return
        recent = slice(max(0, frame - TRAIL_STEPS), frame + 1)
        for agent in np.flatnonzero(recording.alive[frame]):
            path = recording.places[recent, agent, 0][recording.alive[recent, agent]]
            pen.line(self._points(path).ravel().tolist(), TRAIL, 3 * OVERSAMPLING, "curve")
            if frame < len(recording.actions):
                target = recording.actions[frame, agent] - len(recording.own_actions)
                if target >= 0:
                    ends = [0, recording.target_rows[frame, agent, target]]
                    line = self._points(recording.places[frame, agent, ends])
                    pen.line(line.ravel().tolist(), TARGET, OVERSAMPLING)

    def _draw_unlisted_agents(self, pen: ImageDraw.ImageDraw, points: Points) -> None:
        """Where hidden rows are zeros, a hidden teammate is only in its own table."""
        recording, listed = self._recording, points[self._recording.exists[self._at]]
        for point in self._points(recording.places[self._frame, recording.alive[self._frame], 0]):
            if np.abs(listed - point).max(-1).min(initial=np.inf) > self._radius:
                pen.circle(point, self._radius, outline=QUIET, width=2 * OVERSAMPLING)

    def _draw_entities(self, pen: ImageDraw.ImageDraw, points: Points) -> None:
        recording, radius = self._recording, self._radius
        for row in np.flatnonzero(recording.exists[self._at])[::-1]:
            kind = recording.kinds[recording.kind[self._at][row]]
            corners = (points[row] + radius * np.array(kind.outline)).ravel().tolist()
            if self._following and not recording.visible[self._at][row]:
                pen.polygon(corners, outline=kind.colour, width=2 * OVERSAMPLING)
            else:
                fill = INK if self._following and row == 0 else kind.colour
                pen.polygon(corners, fill, "white", OVERSAMPLING)
            if recording.health is not None:
                x, y = points[row] - radius * np.array([1, 1.6])
                for share, colour in ((1, "#c5ccd4"), (recording.health[self._at][row], INK)):
                    pen.line((x, y, x + 2 * radius * share, y), colour, 2 * OVERSAMPLING)

    def _draw_guesses(self, pen: ImageDraw.ImageDraw) -> None:
        if (guesses := self._recording.guesses) is None:
            return
        arm = 6 * OVERSAMPLING
        points = self._points(guesses[self._at][self._recording.unseen[self._at]])
        for x, y in np.nan_to_num(points).clip(arm, self._side - arm):
            for rise in (arm, -arm):
                pen.line((x - arm, y - rise, x + arm, y + rise), GUESS, 3 * OVERSAMPLING)

    def _captions(self) -> list[tuple[str, str]]:
        recording = self._recording
        captions = [(recording.task, f"step {self._frame} of {len(recording.actions)}")]
        if self._hides:
            cross = "" if recording.guesses is None else "cross: its guess"
            captions.append((f"hollow: hidden from agent {recording.agent} (black)", cross))
        return captions
