"""Whether a task can carry a policy's messages."""

from ma2rl.core.errors import InputError
from ma2rl.core.messages import Channel
from ma2rl.data.reading import Recorded
from ma2rl.envs import AnyEnv
from ma2rl.play.routing import NO_PLACES


def check_channel(task: str, channel: Channel | None, source: AnyEnv | Recorded) -> None:
    if channel is None:
        return
    geometry = source.layout.geometry
    placed = not isinstance(source, Recorded) and source.gives_places
    if channel.range and not (placed or (geometry and geometry.position)):
        raise InputError(f"In {task}: {NO_PLACES}")
    disagree = source.layout.row_order == "any" or source.adaptation.trial.disagree
    if channel.track_columns and disagree:
        raise InputError(
            f"The agents of {task} cannot share tracks, since they do not agree on which entity is "
            "which. Give rows, and row 0 too, ids that mean the same to every agent. "
            "Or train with --message-tracks false."
        )
