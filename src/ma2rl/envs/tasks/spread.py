"""Spread: n agents cover n landmarks without touching, by the rules of MAPPO's `simple_spread`."""

import dataclasses
import math
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ma2rl.core.errors import InputError
from ma2rl.core.spaces import Box
from ma2rl.core.task_names import check_option
from ma2rl.core.types import Flags, Geometry, Layout, Observation, Outcome, Size
from ma2rl.envs.base import (
    Env,
    Family,
    check_steps,
    check_switch,
    check_team_size,
    check_time_limit,
    own_row_first,
)
from ma2rl.envs.ranges import COUNT, Count, only_fielded

TIME_LIMIT = 25
TIME_STEP = 0.1
VELOCITY_KEPT = 0.75
FORCE = 5.0
ACTION_FORCES = FORCE * np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]], np.float32)
CONTACT_DISTANCE = 0.3
CONTACT_FORCE = 100.0
CONTACT_SOFTNESS = 0.001
OFFSET_SCALE = 2.0
# Landmarks lie within this of the centre, along each axis.
FIELD = 0.8
# Steps of sight between blackouts: the fewest that show a speed.
GLIMPSE = 2

LAYOUT = Layout(
    family="spread",
    features=("self", "agent", "landmark", "dx", "dy", "distance", "vx", "vy", "x", "y"),
    own_actions=("stay", "right", "left", "up", "down"),
    geometry=Geometry(("dx", "dy"), OFFSET_SCALE, position=("x", "y"), distance="distance"),
)
CONTINUOUS_LAYOUT = dataclasses.replace(LAYOUT, own_actions=(), action_space=Box(-1, 1, (2,)))

Places = Float[Array, "agent 2"]


class SpreadState(eqx.Module):
    positions: Float[Array, "agent 2"]
    velocities: Float[Array, "agent 2"]
    landmarks: Float[Array, "landmark 2"]
    time: Int[Array, ""]
    courses: Float[Array, "landmark 2"] | None = None
    """The landmarks' velocities, if they drift."""
    fielded: Bool[Array, " agent"] | None = None
    """In a range of sizes, the agents and the landmarks that this episode has."""


class Spread(Env[SpreadState]):
    """Rows are the agent, the other agents, then the landmarks.

    As in the original, an agent knows its own velocity and position, and only offsets of others.
    """

    def __init__(
        self,
        name: str,
        sight: float = math.inf,
        flicker: float = 0.0,
        time_limit: int = TIME_LIMIT,
        continuous: bool = False,
        drift: float = 0.0,
        blackout: int = 0,
    ) -> None:
        self.layout = CONTINUOUS_LAYOUT if check_switch("continuous", continuous) else LAYOUT
        if not re.fullmatch(COUNT, name):
            raise InputError(
                f"Spread takes a number of agents, such as spread:3 or spread:3..12, not {name!r}."
            )
        self.count = Count(*map(check_team_size, Count.parse(name).checked()))
        self.size = Size(agents=self.count.high, rows=2 * self.count.high)
        self.sight = check_option("sight", sight, 0, math.inf)
        self.flicker = check_option("flicker", flicker, 0, 1)
        self.time_limit = check_time_limit(time_limit)
        self.drift = check_option("drift", drift, 0, FIELD / TIME_STEP)
        self.blackout = check_steps("blackout", blackout, low=0)

    def reset(self, key: PRNGKeyArray) -> SpreadState:
        agents, landmarks = jax.random.uniform(key, (2, self.size.agents, 2), minval=-1, maxval=1)
        courses = None
        if self.drift:
            angles = math.tau * jax.random.uniform(jax.random.fold_in(key, 1), (self.size.agents,))
            courses = self.drift * jnp.column_stack([jnp.cos(angles), jnp.sin(angles)])
        fielded = self.count.drawn(jax.random.fold_in(key, 2)) if self.count.varies else None
        still = jnp.zeros_like(agents)
        return SpreadState(agents, still, FIELD * landmarks, jnp.int32(0), courses, fielded)

    def observe(self, key: PRNGKeyArray, state: SpreadState) -> Observation:
        agents, rows, _ = self.size
        places = jnp.concatenate([state.positions, state.landmarks])
        offsets = places[own_row_first(agents, rows)] - state.positions[:, None]
        distances = jnp.linalg.norm(offsets, axis=-1)

        own = np.arange(rows) == 0
        kinds = np.repeat(np.eye(3, dtype=np.float32), [1, agents - 1, agents], axis=0)
        motion = jnp.concatenate([state.velocities, state.positions], axis=-1)
        entities = jnp.concatenate(
            [
                jnp.broadcast_to(kinds, (agents, rows, 3)),
                OFFSET_SCALE * offsets,
                OFFSET_SCALE * distances[..., None],
                jnp.where(own[:, None], motion[:, None], 0.0),
            ],
            axis=-1,
        )
        visible = distances <= self.sight
        if self.flicker:
            visible &= jax.random.uniform(key, visible.shape) >= self.flicker
        if self.blackout:
            visible &= state.time % (GLIMPSE + self.blackout) < GLIMPSE
        seen = Observation.of_team(entities, visible | own, np.ones(self.layout.own_options, bool))
        return only_fielded(seen, None if state.fielded is None else jnp.tile(state.fielded, 2))

    def step(
        self, key: PRNGKeyArray, state: SpreadState, actions: Array
    ) -> tuple[SpreadState, Outcome]:
        pushes = (
            FORCE * actions if self.layout.action_space else jnp.asarray(ACTION_FORCES)[actions]
        )
        fielded = np.ones(self.size.agents, bool) if state.fielded is None else state.fielded
        forces = pushes + _contact_forces(state.positions, fielded)
        velocities = VELOCITY_KEPT * state.velocities + TIME_STEP * forces
        positions = state.positions + TIME_STEP * velocities
        time, (landmarks, courses) = state.time + 1, _drifted(state)

        uncovered = _distances(landmarks, positions, fielded).min(-1).sum(where=fielded)
        # Ordered pairs, each agent with itself included: that is how the original counts.
        collisions = (_distances(positions, positions, fielded) < CONTACT_DISTANCE).sum()
        outcome = Outcome(
            reward=-(fielded.sum() * uncovered + collisions),
            terminated=jnp.array(False),
            truncated=time >= self.time_limit,
            won=jnp.array(False),
        )
        return SpreadState(positions, velocities, landmarks, time, courses, state.fielded), outcome


def _drifted(state: SpreadState) -> tuple[Array, Array | None]:
    """The next landmarks and their courses. They bounce off the field's edge."""
    if state.courses is None:
        return state.landmarks, None
    ahead = state.landmarks + TIME_STEP * state.courses
    beyond = ahead - jnp.clip(ahead, -FIELD, FIELD)
    return ahead - 2 * beyond, jnp.where(beyond == 0, state.courses, -state.courses)


def _distances(a: Places, b: Places, fielded: Flags) -> Float[Array, "agent agent"]:
    """Infinite to and from those that an episode lacks."""
    return jnp.where(fielded[:, None] & fielded, jnp.linalg.norm(a[:, None] - b, axis=-1), jnp.inf)


def _contact_forces(positions: Places, fielded: Flags) -> Places:
    distances = _distances(positions, positions, fielded)
    overlap = CONTACT_SOFTNESS * jax.nn.softplus((CONTACT_DISTANCE - distances) / CONTACT_SOFTNESS)
    directions = (positions[:, None] - positions) / jnp.maximum(distances, 1e-9)[..., None]
    return CONTACT_FORCE * (overlap[..., None] * directions).sum(1)


FAMILY = Family(
    "spread",
    Spread,
    examples={
        "spread:3": "3 agents cover 3 landmarks; any number works",
        "spread:3..12": "each episode draws its size",
        "spread:3,sight=0.8": "entities further than 0.8 are hidden",
        "spread:3,flicker=0.8": "each other entity is hidden with probability 0.8, anew each step",
        "spread:3,drift=0.6": "landmarks move 0.06 a step, and bounce off the edge",
        "spread:3,blackout=10": "all else is seen for 2 steps, then hidden for 10, and so on",
        "spread:3,reveal=false": "in any compiled family: not even training knows the hidden rows",
        "spread:3,continuous=true": "an action is a force along each axis, from -1 to 1",
        "spread:3,time_limit=50": "episodes of 50 steps, in place of 25",
    },
    # Every step pays, and a move pays off within ten. At 0.99 advantages are mostly noise, and
    # teams settle for sending one agent away to avoid collisions.
    defaults={"gamma": 0.9, "gae_lambda": 0.85},
)
