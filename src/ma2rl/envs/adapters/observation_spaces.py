"""An observation space of Gymnasium or of the old Gym, as columns and images."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ma2rl.core.images import Image, is_image
from ma2rl.envs.adapters.flat_view import WHOLE, Parts
from ma2rl.envs.adapters.team_actions import Agent

MASK = "action_mask"
# The first two hold numbers, and the others categories.
LEAVES = ("Box", "MultiBinary", "Discrete", "MultiDiscrete")


class _Leaf(NamedTuple):
    path: tuple[Any, ...]
    kind: str
    space: Any


class Observed:
    """Its columns are in the order of `gymnasium.spaces.flatten`. It leaves out any action mask.

    `ValueError` or `NotImplementedError` if the space has no fixed length.
    """

    def __init__(self, space: Any, example: Any = None) -> None:
        """An `example` has the last word on an image's shape, which is often declared amiss."""
        self._bare = kind_of(space) != "Dict"
        self._columns: list[tuple[_Leaf, slice]] = []
        self._images: list[tuple[_Leaf, Image]] = []
        self.width, parts = 0, []
        for leaf in _leaves(space):
            part: Any = self._image(leaf, example) or (_name(leaf), _length(leaf))
            parts.append(part)
            if isinstance(part, Image):
                self._images.append((leaf, part))
            else:
                self._columns.append((leaf, slice(self.width, self.width + part[1])))
                self.width += part[1]
        self.parts: Parts = tuple(parts)
        self.shape: tuple[int, ...] = (kind_of(space) in LEAVES[:2] and space.shape) or (
            self.width,
        )

    def fill(self, given: Any, cells: np.ndarray, images: Sequence[np.ndarray] = ()) -> None:
        """From one observation or from a batch, as the leading axes of `cells` say."""
        given = self._unwrapped(given)
        for leaf, span in self._columns:
            values, own = _at(given, leaf.path), cells[..., span]
            own[...] = _encoded(leaf, values, own.shape[:-1]).reshape(own.shape)
        for (leaf, image), kept in zip(self._images, images, strict=True):
            kept[...] = read_image(image, _at(given, leaf.path), cells.shape[:-1])

    def _unwrapped(self, given: Any) -> Any:
        """PettingZoo's tutorial puts a mask beside an observation, and in no space."""
        return given[WHOLE] if self._bare and isinstance(given, dict) else given

    def _image(self, leaf: _Leaf, example: Any) -> Image | None:
        if leaf.kind not in LEAVES[:2] or not is_image(shape := leaf.space.shape):
            return None
        seen = () if example is None else np.shape(_at(self._unwrapped(example), leaf.path))
        misdeclared = is_image(seen) and math.prod(seen) == math.prod(shape)
        dtype = "uint8" if leaf.kind == "MultiBinary" else leaf.space.dtype
        return Image(_name(leaf), seen if misdeclared else shape, dtype)


def read_image(image: Image, given: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
    """As it is kept. `ValueError` if it does not fit."""
    pixels = np.asarray(given).reshape(*batch, *image.shape)
    if image.dtype == "uint8" and pixels.dtype.kind not in "iub":
        with np.errstate(invalid="ignore"):
            if (pixels.astype(np.uint8) != pixels).any():
                raise ValueError(f"{image.name} is of uint8, and holds other numbers")
    kept: np.ndarray = image.kept(pixels)
    return kept


def declared_space(env: Any, agent: Agent) -> Any:
    """None if there is none."""
    try:
        with warnings.catch_warnings(action="ignore"):  # PettingZoo's, for a missing space
            return env.observation_space(agent)
    except (AttributeError, LookupError, NotImplementedError, TypeError):
        return None


def space_like(observation: Any) -> Any:
    from gymnasium import spaces

    if isinstance(observation, Mapping):
        return spaces.Dict({key: space_like(each) for key, each in observation.items()})
    if isinstance(observation, tuple):
        return spaces.Tuple(map(space_like, observation))
    if getattr(observation, "dtype", None) == np.uint8:
        return spaces.Box(0, 255, observation.shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, np.shape(observation))


def kind_of(space: Any) -> str:
    """By name, so that the old Gym's spaces count too. Plain containers are as their spaces."""
    if isinstance(space, Mapping):
        return "Dict"
    names = [kind.__name__ for kind in type(space).__mro__]
    if {"Tuple", "tuple", "list"} & set(names):
        return "Tuple"
    return next((name for name in names if name in (*LEAVES, "Sequence")), names[0])


def _leaves(space: Any, path: tuple[Any, ...] = ()) -> Iterator[_Leaf]:
    if (kind := kind_of(space)) not in ("Dict", "Tuple"):
        yield _Leaf(path, kind, space)
        return
    for key, each in space.items() if kind == "Dict" else enumerate(space):
        if path or key != MASK:
            yield from _leaves(each, (*path, key))


def _name(leaf: _Leaf) -> str:
    return ".".join(map(str, leaf.path)) or WHOLE


def _at(given: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        given = given[key]
    return given


def _length(leaf: _Leaf) -> int:
    if leaf.kind in LEAVES[:2]:
        return math.prod(leaf.space.shape)
    if leaf.kind in LEAVES:
        return int(_options(leaf).sum())
    from gymnasium.spaces import flatdim

    return flatdim(leaf.space)


def _options(leaf: _Leaf) -> np.ndarray:
    return np.ravel(leaf.space.n if leaf.kind == "Discrete" else leaf.space.nvec).astype(int)


def _encoded(leaf: _Leaf, values: Any, batch: tuple[int, ...]) -> np.ndarray:
    """With any category as flags."""
    if leaf.kind in LEAVES[:2]:
        return np.asarray(values).astype(leaf.space.dtype, copy=False)  # As `flatten` does
    if leaf.kind not in LEAVES:
        from gymnasium.spaces import flatten

        return np.array([flatten(leaf.space, each) for each in (values if batch else [values])])
    options, start = _options(leaf), np.ravel(getattr(leaf.space, "start", 0))
    chosen = np.asarray(values).reshape(*batch, len(options)).astype(int) - start
    if ((chosen < 0) | (chosen >= options)).any():
        raise ValueError(f"{_name(leaf)} is outside {leaf.space}")
    flags = np.zeros((*batch, options.sum()), np.float32)
    np.put_along_axis(flags, chosen + options.cumsum() - options, 1, axis=-1)
    return flags
