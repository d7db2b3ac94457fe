"""Whether a task can carry a policy's messages."""

from ma2rl.algorithms.tables import has_position
from ma2rl.core.errors import InputError
from ma2rl.core.messages import Channel, cannot_share_tracks, shares_tracks
from ma2rl.data.reading import Recorded
from ma2rl.envs import AnyEnv
from ma2rl.play.routing import NO_PLACES


def check_channel(task: str, channel: Channel | None, source: AnyEnv | Recorded) -> None:
    if channel is None:
        return
    if channel.range and not has_position(source.layout):
        if isinstance(source, Recorded):
            raise InputError(f"A message range needs the agents' positions, and {task} has none.")
        if not source.gives_places:
            raise InputError(f"In {task}: {NO_PLACES}")
    if shares_tracks(channel) and not can_share_tracks(source):
        raise cannot_share_tracks(task)


def can_share_tracks(source: AnyEnv | Recorded) -> bool:
    return source.layout.row_order != "any" and not source.adaptation.trial.disagree
