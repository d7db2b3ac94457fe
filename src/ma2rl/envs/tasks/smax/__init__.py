"""SMAX: JaxMARL's battles against its scripted enemy, with its standard rules."""

import re
from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from ma2rl.core.errors import InputError
from ma2rl.core.types import Geometry, Layout, Observation, Outcome, Size
from ma2rl.envs.base import (
    Env,
    Family,
    check_option,
    check_team_size,
    check_time_limit,
    own_row_first,
)
from ma2rl.envs.tasks.smax import rules, starts
from ma2rl.envs.tasks.smax.enemy import Intent, enemy_actions

# SMAC's letters, in the order of SMAX's type ids. SMAC has no letter for a marauder.
UNITS = {
    "m": "marine",
    "r": "marauder",
    "s": "stalker",
    "z": "zealot",
    "zg": "zergling",
    "h": "hydralisk",
}
OFFSET_SCALE = 1 / 4
POSITION_SCALE = 1 / 16

LAYOUT = Layout(
    family="smax",
    features=(
        *("self", "ally", "enemy", "dx", "dy", "distance", "move_x", "move_y", "x", "y"),
        *("health", "cooldown", *UNITS.values()),
    ),
    own_actions=("up", "right", "down", "left", "stop"),
    targeted=True,
    counted=("ally", "enemy"),
    geometry=Geometry(("dx", "dy"), OFFSET_SCALE, ("x", "y"), POSITION_SCALE, "distance"),
)


class Battle(eqx.Module):
    state: rules.Units
    enemy_policy_state: Intent


class Smax(Env[Battle]):
    """Rows are the agent, its allies, then the enemies, which are the targets.

    A dead unit is a hidden row of zeros. `x` and `y` count from the centre of the map.
    """

    layout = LAYOUT
    has_wins = True

    def __init__(
        self, name: str, sight: float = 1.0, time_limit: int = 100, flicker: float = 0.0
    ) -> None:
        self.sight = check_option("sight", sight, 0, 100)
        self.flicker = check_option("flicker", flicker, 0, 1)
        self.time_limit = check_time_limit(time_limit)
        allies, enemies, self.redrawn = parse_line_up(name)
        self.size = Size(len(allies), len(allies) + len(enemies), len(enemies))
        self.types, self.resets_rarely = (*allies, *enemies), self.redrawn

    def reset(self, key: PRNGKeyArray) -> Battle:
        (allies, _, enemies), key = self.size, jax.random.split(key)[1]
        if self.redrawn:
            units = rules.deployed(*starts.redrawn(key, allies), allies)
        else:
            units = rules.deployed(starts.face_to_face(key, allies, enemies), self.types, allies)
        return Battle(units, Intent.blank(enemies))

    def observe(self, key: PRNGKeyArray, state: Battle) -> Observation:
        (agents, rows, targets), units = self.size, state.state
        types, alive = units.unit_types, units.unit_alive[:agents]
        order = own_row_first(agents, rows)
        own = (np.arange(rows) == 0)[:, None]

        offsets = units.unit_positions[order] - units.unit_positions[:agents, None]
        distances = jnp.linalg.norm(offsets, axis=-1)
        centred = units.unit_positions[:agents] - starts.CENTRE
        cooldown = units.unit_weapon_cooldowns / units.stat(rules.COOLDOWN)
        condition = jnp.column_stack(
            [
                units.unit_health / units.stat(rules.HEALTH),
                jnp.clip(cooldown, 0, 1),
                jax.nn.one_hot(types, len(UNITS)),
            ]
        )
        kinds = np.repeat(np.eye(3, dtype=np.float32), [1, agents - 1, targets], axis=0)
        entities = jnp.concatenate(
            [
                jnp.broadcast_to(kinds, (agents, rows, 3)),
                OFFSET_SCALE * offsets,
                OFFSET_SCALE * distances[..., None],
                jnp.where(own, 0.0, units.prev_movement_actions[order]),
                jnp.where(own, POSITION_SCALE * centred[:, None], 0.0),
                condition[order],
            ],
            axis=-1,
        )

        living = units.unit_alive[order] & alive[:, None]
        sight = self.sight * units.stat(rules.SIGHT)[:agents, None]  # The enemy keeps its own.
        visible = living & ((distances < sight) | own.T)
        in_range = distances < units.stat(rules.REACH)[:agents, None]
        attacks = visible & in_range
        if self.flicker:
            shown = jax.random.uniform(key, visible.shape) >= self.flicker
            visible &= shown | (np.arange(rows) < agents)
            # Or the mask would tell which hidden enemies are alive and in range. A miss is wasted.
            attacks = alive[:, None] & (in_range | ~visible)
        moves = alive[:, None] | (np.arange(len(LAYOUT.own_actions)) == rules.STOP)
        return Observation.of_team(
            jnp.where(living[..., None], entities, 0.0),
            visible,
            jnp.concatenate([moves, attacks[:, agents:]], axis=-1),
            alive=alive,
            target_rows=np.arange(agents, rows),
        )

    def step(
        self, key: PRNGKeyArray, state: Battle, actions: Int[Array, " agent"]
    ) -> tuple[Battle, Outcome]:
        agents, before = self.size.agents, state.state
        key, enemy_key = jax.random.split(key)
        theirs, intent = enemy_actions(enemy_key, before, state.enemy_policy_state)
        after = rules.fought(key, before, jnp.concatenate([actions, theirs]), agents)

        allies_left, enemies_left = after.unit_alive[:agents].any(), after.unit_alive[agents:].any()
        wounds = (before.unit_health - after.unit_health) / after.stat(rules.HEALTH)
        won, goes_on = allies_left & ~enemies_left, allies_left & enemies_left
        # JaxMARL reads its clock before it advances it, so a standoff lasts one step longer.
        truncated = goes_on & (before.step >= self.time_limit)
        outcome = Outcome(wounds[agents:].mean() + won, ~goes_on, truncated, won)
        return Battle(replace(after, done=outcome.done), intent), outcome

    def enemy_targets(self, state: Battle) -> Int[Array, " target"]:
        agents = self.size.agents
        return rules.victims(state.state.prev_attack_actions, agents)[agents:]


def parse_line_up(name: str) -> tuple[list[int], list[int], bool]:
    """Type ids of allies and of enemies, and whether each episode redraws types and places."""
    if match := re.fullmatch(r"smacv2_(\d+)_units", name):
        team = [0] * check_team_size(int(match[1]))
        return team, team, True

    group = r"(\d+)(zg|[mrszh])"
    match = re.fullmatch(rf"(?P<allies>(?:{group})+)(?:_vs_(?P<enemies>(?:{group})+))?", name)
    if not match:
        letters = ", ".join(f"{letter} ({unit})" for letter, unit in UNITS.items())
        raise InputError(
            f"Unknown SMAX line-up {name!r}. Write counts and letters, such as 2s3z or 5m_vs_6m. "
            f"The letters are {letters}."
        )

    def side(text: str) -> list[int]:
        groups = [(int(count), letter) for count, letter in re.findall(group, text)]
        check_team_size(sum(count for count, _ in groups))
        return [list(UNITS).index(letter) for count, letter in groups for _ in range(count)]

    return side(match["allies"]), side(match["enemies"] or match["allies"]), False


FAMILY = Family(
    "smax",
    Smax,
    examples={
        "smax:2s3z": "2 stalkers and 3 zealots on each side",
        "smax:7m_vs_9m": "any line-up of " + ", ".join(f"{k} {v}" for k, v in UNITS.items()),
        "smax:smacv2_5_units": "5 a side, with types and places redrawn each episode",
        "smax:2s3z,sight=0.6": "the learners' sight range times 0.6",
        "smax:2s3z,flicker=0.8": "each enemy is hidden 80% of the time, and may be shot at blind",
        "smax:2s3z,time_limit=200": "in place of 100; as in JaxMARL, a battle gets one step more",
    },
)
