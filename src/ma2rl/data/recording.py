"""Recording a player's episodes."""

import collections
import contextlib
import hashlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ma2rl.core.players import Player
from ma2rl.core.trees import by_name
from ma2rl.data.shards import Frames, Header, Shard, as_frames, ending_with, shard_paths
from ma2rl.play.base import Source
from ma2rl.store.migrations import ADDED_TO_SCALING


def player_id(player: Player, *circumstances: object) -> str:
    """By its weights and not by its path, where another policy may lie later."""
    digest = hashlib.sha256(repr((type(player).__name__, *circumstances)).encode())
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


def unrevealed(episode: Frames) -> Frames:
    return episode | {"entities": episode["entities"] * episode["visible"][..., None]}
