"""Whether a task can carry a policy's messages."""

from ma2rl.core.errors import InputError
from ma2rl.core.messages import Channel
from ma2rl.data.reading import Recorded
from ma2rl.envs import AnyEnv
from ma2rl.play.routing import NO_PLACES

DISAGREE = (
    "Its agents do not agree on which entity is which. In a task of your own, give every row, and "
    "row 0 too, an id that means the same to all agents."
)


def check_channel(task: str, channel: Channel | None, source: AnyEnv | Recorded) -> None:
    if channel is None:
        return
    geometry = source.layout.geometry
    placed = not isinstance(source, Recorded) and source.gives_places
    if channel.range and not (placed or (geometry and geometry.position)):
        raise InputError(f"In {task}: {NO_PLACES}")
    if channel.track_columns and not can_share_tracks(source):
        raise InputError(f"This policy shares tracks, and in {task} it cannot. {DISAGREE}")


def can_share_tracks(source: AnyEnv | Recorded) -> bool:
    return source.layout.row_order != "any" and not source.adaptation.trial.disagree
