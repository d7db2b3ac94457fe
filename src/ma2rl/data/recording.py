"""Recording a player's episodes."""

import collections
import contextlib
import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ma2rl.core.columns import as_read
from ma2rl.core.players import Player, bot_of
from ma2rl.core.trees import by_name
from ma2rl.core.types import Layout
from ma2rl.data.shards import (
    RESULTS,
    Frames,
    Header,
    Shard,
    as_frames,
    ending_with,
    observation_in,
    observed_arrays,
    shard_paths,
)
from ma2rl.play.base import Source
from ma2rl.store.migrations import ADDED_TO_SCALING


def player_id(player: Player, *circumstances: object) -> str:
    """By its weights and not by its path, where another policy may lie later."""
    digest = hashlib.sha256(repr((type(player).__name__, *circumstances)).encode())
    if bot := bot_of(player):
        digest.update(bot.fingerprint())
    for name, leaf in by_name(player).items():
        if not name.endswith(ADDED_TO_SCALING):  # So an earlier release's recording resumes.
            digest.update(np.asarray(leaf).tobytes())
    return digest.hexdigest()


def missing_episodes(folder: Path, header: Header, wanted: int) -> list[range]:
    shards = map(Shard.at, shard_paths(folder))
    held = sorted((x.episodes.start, x.episodes.stop) for x in shards if x.header == header)
    bounds = [0, *itertools.chain.from_iterable(held), wanted]
    gaps = zip(bounds[::2], bounds[1::2], strict=True)
    return [gap for start, stop in gaps if (gap := range(start, min(stop, wanted)))]


def whole_episodes(source: Source, player: Player, episodes: range, seed: int) -> Iterator[Frames]:
    """In order, though they end in another."""
    stretches: dict[int, list[Frames]] = collections.defaultdict(list)
    ended: dict[int, Frames] = {}
    due = episodes.start
    with contextlib.closing(source.experience(player, episodes, seed)) as played:
        for numbers, steps in played:
            now, after = (
                as_frames(seen, steps.decision.action, steps.outcome)
                for seen in (steps.observation, steps.successor)
            )
            done = np.asarray(steps.outcome.done)
            for number in np.unique(numbers).tolist():
                own = np.flatnonzero(numbers == number)
                stretches[number].append({name: each[own] for name, each in now.items()})
                if done[own[-1]]:
                    final = {name: each[own[-1:]] for name, each in after.items()}
                    ended[number] = ending_with(stretches.pop(number), final)
            while due in ended:
                yield ended.pop(due)
                due += 1


def laid_out(episode: Frames, layout: Layout) -> Frames:
    """With a folder's columns and images. A global state that the task no longer gives is zeros."""
    seen = as_read(observation_in(episode), layout)
    if layout.state_size and seen.state is None:
        blank: Any = np.zeros((len(seen.alive), layout.state_size), np.float32)
        seen = replace(seen, state=blank)
    return {name: episode[name] for name in ("action", *RESULTS)} | observed_arrays(seen)


def unrevealed(episode: Frames) -> Frames:
    return episode | {"entities": episode["entities"] * episode["visible"][..., None]}
