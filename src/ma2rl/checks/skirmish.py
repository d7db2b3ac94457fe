"""A made-up task with targets, hidden rows and deaths, whose sizes all differ."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ma2rl.core.spaces import Box
from ma2rl.core.types import Layout, Observation, Outcome, Size
from ma2rl.envs import Env

LAYOUT = Layout(
    "skirmish", ("ally", "enemy", *"abcd"), ("stay", "go"), targeted=True, counted=("ally", "enemy")
)
REAL_LAYOUT = replace(LAYOUT, own_actions=(), targeted=False, action_space=Box(-1, 1, (3,)))
SIZE = Size(agents=3, rows=8, targets=5)
TARGET_ROWS = np.arange(SIZE.agents, SIZE.rows)
KINDS = np.repeat(np.eye(2, dtype=np.float32), [SIZE.agents, SIZE.targets], axis=0)

StepsLeft = Float[Array, " agent"]


class Skirmish(Env[StepsLeft]):
    """Rows are noise. Agents die at random times, and an episode is cut soon after a death."""

    def __init__(self, *, real: bool = False) -> None:
        """With `real` actions, it has no targets."""
        self.layout, self.size = (REAL_LAYOUT, SIZE._replace(targets=0)) if real else (LAYOUT, SIZE)

    def reset(self, key: PRNGKeyArray) -> StepsLeft:
        return jax.random.uniform(key, (SIZE.agents,), maxval=7)

    def observe(self, key: PRNGKeyArray, state: StepsLeft) -> Observation:
        draws = jax.random.uniform(key, (SIZE.agents, SIZE.rows, 5), minval=-1)
        kinds = np.broadcast_to(KINDS, (SIZE.agents, *KINDS.shape))
        visible = (draws[..., 0] > -0.3) | (np.arange(SIZE.rows) == 0)
        legal = jnp.concatenate([np.ones((SIZE.agents, 2), bool), visible[:, SIZE.agents :]], -1)
        entities = jnp.concatenate([kinds, draws[..., 1:]], -1)
        if self.layout.action_space:
            return Observation.of_team(entities, visible, alive=state > 0)
        return Observation.of_team(
            entities, visible, legal, alive=state > 0, target_rows=TARGET_ROWS
        )

    def step(
        self, key: PRNGKeyArray, state: StepsLeft, actions: Int[Array, " agent"]
    ) -> tuple[StepsLeft, Outcome]:
        left = state - 1
        lost, cut = (left <= 0).all(), left.min() < -3
        return left, Outcome(actions.mean(), lost, cut & ~lost, won=jnp.array(False))
