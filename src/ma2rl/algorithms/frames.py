"""Frames of reference. A teammate's tracks can be used once both agents are placed in one frame.

With a position, all are in the world's. Without, each agent starts a frame of its own and places
itself in it by dead reckoning. Two agents that know where one entity is, which may be either of
them, join the frame with the lower number.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ma2rl.algorithms.association import picked
from ma2rl.algorithms.sent import Sent
from ma2rl.algorithms.tables import least, offsets
from ma2rl.core.neighbours import FAR
from ma2rl.core.types import Layout

WORLD = 1.0
# An entity joins two frames if its doubts come to less than this. Offsets have a spread of 1.
SURE = 0.1


class Pose(NamedTuple):
    place: Float[Array, "*sender 2"]
    """In the units of the offsets."""
    frame: Float[Array, "*sender 1"]
    """`WORLD`, or 1 more than the id of the agent that started it. 0 is no frame."""


def joined(layout: Layout, pose: Pose, known: Sent, poses: Pose, inbox: Sent) -> Pose:
    """Within one frame, the agent with the lower id corrects the other's drift."""

    def offer(theirs: Pose, sent: Sent) -> Pose:
        common = (known.ids[:, None] == sent.ids) & (known.recency[:, None] * sent.recency > 0)
        errors = jnp.where(common, jnp.square(known.doubt)[:, None] + jnp.square(sent.doubt), FAR)
        row = least(errors.min(1))
        track = least(jnp.where(row[:, None], errors, FAR).min(0))
        to_sender = offsets(layout, picked(row, known.rows) - picked(track, sent.rows))
        senior = (theirs.frame == pose.frame) & (sent.ids[0] < known.ids[0])
        leads = (errors.min() < SURE**2) & ((theirs.frame < pose.frame) | senior)
        return Pose(theirs.place - to_sender, jnp.where(leads, theirs.frame, FAR))

    places, frames = jax.lax.stop_gradient(jax.vmap(offer)(poses, inbox))
    place = jnp.where(frames.min() < FAR, picked(least(frames[:, 0]), places), pose.place)
    return Pose(place, jnp.minimum(pose.frame, frames.min()))
