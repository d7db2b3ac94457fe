"""What SMAC and SMACv2 share: their vectors as rows, and a game that outlives its crashes."""

import functools
import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from ma2rl.core.errors import InputError
from ma2rl.core.types import Geometry, Layout, Observation, Outcome, Size
from ma2rl.envs.base import own_row_first
from ma2rl.envs.host import HostEnv, Simulator

UNITS = (
    *("marine", "marauder", "medivac", "stalker", "zealot", "colossus"),
    *("zergling", "hydralisk", "baneling", "spine_crawler"),
)
MOVES = ("north", "south", "east", "west")
OWN_ACTIONS = ("no_op", "stop", *MOVES)
OFFSET_SCALE = 1 / 4
POSITION_SCALE = 1 / 16
LAUNCH_ATTEMPTS = 3

Game = Any
"""A `StarCraft2Env` of either package. It launches StarCraft II at its first reset."""


def make_layout(family: str, *, own_position: bool) -> Layout:
    """Only what the benchmark lets an agent observe: cooldown and energy are not columns."""
    position = ("x", "y") if own_position else None
    return Layout(
        family=family,
        features=(
            *("self", "ally", "enemy", "dx", "dy", "distance", "in_range"),
            *(f"can_{move}" for move in MOVES),
            *(position or ()),
            *("health", "shield", *UNITS),
        ),
        own_actions=OWN_ACTIONS,
        targeted=True,
        counted=("ally", "enemy"),
        geometry=Geometry(("dx", "dy"), OFFSET_SCALE, position, POSITION_SCALE, "distance"),
    )


class Roster(NamedTuple):
    """The unit that each of a side's type bits stands for. A map of one type a side has no bits."""

    allies: tuple[str, ...]
    enemies: tuple[str, ...]


@dataclass(frozen=True)
class Scenario:
    layout: Layout
    roster: Roster
    map_file: str
    make_game: Callable[[int], Game]
    """Takes a seed. Must be picklable."""

    def host_env(self, *, maps_from: str) -> HostEnv:
        game = self.make_game(0)
        _check_installed(self.map_file, maps_from)
        targets = game.n_actions - len(OWN_ACTIONS)
        size = Size(game.n_agents, game.n_agents + game.n_enemies, targets)
        return HostEnv(self.layout, size, has_wins=True, start=functools.partial(Battle, self))


class Battle(Simulator):
    """One copy of the game. A crash truncates the episode, and the next reset replaces the game."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._game: Game = None
        # Until an episode has finished, the packages answer a second reset by launching another
        # game and shrinking all later rewards. After a crash they hold units that are gone.
        self._reusable = False

    def reset(self, seed: int) -> Observation:
        for _ in range(LAUNCH_ATTEMPTS):
            if not self._reusable:
                self._replace_game(seed)
            try:
                # The packages absorb some failures, leaving only these two signs of them.
                if self._game.reset() is None or self._game.force_restarts:
                    raise ConnectionError("The game failed while it was placing the units.")
            except Exception as error:  # A crash here surfaces as anything, even a KeyError.
                self._reusable, failure = False, error
            else:
                self._latest = observe(self._game, self._scenario)
                return self._latest
        self.close()
        raise RuntimeError(
            f"StarCraft II failed to start a battle {LAUNCH_ATTEMPTS} times in a row: {failure!r}"
        ) from failure

    def step(self, actions: Int[np.ndarray, " agent"]) -> tuple[Observation, Outcome]:
        reward, ended, info = self._game.step(actions)
        crashed = bool(self._game.force_restarts)
        if not crashed:
            self._latest = observe(self._game, self._scenario)
        if ended:
            self._reusable = not crashed
        truncated = crashed or info.get("episode_limit", False)
        fields: dict[str, Any] = {
            "reward": np.float32(reward),
            "terminated": np.bool_(ended and not truncated),
            "truncated": np.bool_(truncated),
            "won": np.bool_(info.get("battle_won", False)),
        }
        return self._latest, Outcome(**fields)

    def close(self) -> None:
        if self._game is not None:
            self._game.close()
        self._game, self._reusable = None, False

    def _replace_game(self, seed: int) -> None:
        self.close()
        self._game = self._scenario.make_game(seed)
        if {"smac.env", "smacv2.env"} <= sys.modules.keys():
            raise InputError(
                "The smac and smacv2 packages define maps of the same names, so a process that "
                "has loaded both cannot launch the game. Run each family in its own process."
            )


def observe(game: Game, scenario: Scenario) -> Observation:
    """Rows are the agent, its allies, then the enemies. A dead unit is a hidden row of zeros.

    Values come from the state, so hidden rows are true. The observation decides what is hidden.
    """
    units = _read_units(game, scenario.roster)
    action_mask = np.array(game.get_avail_actions(), bool)
    agents, rows = game.n_agents, game.n_agents + game.n_enemies
    order = own_row_first(agents, rows)
    own = (np.arange(rows) == 0)[:, None]
    alive = units.health[:agents] > 0

    healers = units.types[:agents, UNITS.index("medivac")] > 0
    target_rows = _target_rows(order, healers, action_mask.shape[1] - len(OWN_ACTIONS))
    in_range = np.zeros((agents, rows), bool)
    np.put_along_axis(in_range, target_rows, action_mask[:, len(OWN_ACTIONS) :], axis=1)

    offsets = OFFSET_SCALE * (units.positions[order] - units.positions[:agents, None])
    own_columns = action_mask[:, [OWN_ACTIONS.index(move) for move in MOVES]]
    if "x" in scenario.layout.features:
        own_columns = np.hstack([own_columns, POSITION_SCALE * units.positions[:agents]])
    kinds = np.repeat(np.eye(3), [1, agents - 1, game.n_enemies], axis=0)
    entities = np.concatenate(
        [
            np.broadcast_to(kinds, (agents, rows, 3)),
            offsets,
            np.linalg.norm(offsets, axis=-1, keepdims=True),
            in_range[..., None],
            own * own_columns[:, None],
            np.column_stack([units.health, units.shield, units.types])[order],
        ],
        axis=-1,
        dtype=np.float32,
    )
    entities[~(alive[:, None] & (units.health[order] > 0))] = 0
    fields: dict[str, Any] = {
        "entities": entities,
        "visible": np.column_stack([alive, _others_seen(game)]),
        "present": np.ones((agents, rows), bool),
        "target_rows": target_rows,
        "action_mask": action_mask,
        "alive": alive,
    }
    return Observation(**fields)


class _Units(NamedTuple):
    health: Float[np.ndarray, " unit"]
    shield: Float[np.ndarray, " unit"]
    positions: Float[np.ndarray, "unit 2"]
    """From the centre of the map."""
    types: Float[np.ndarray, "unit type"]


def _read_units(game: Game, roster: Roster) -> _Units:
    """Allies, then enemies."""
    extent = np.array([game.max_distance_x, game.max_distance_y])

    def side(state: np.ndarray, shields: int, names: tuple[str, ...]) -> _Units:
        health, position, shield, bits = np.split(state, np.cumsum([1, 2, shields]), axis=1)
        types = np.zeros((len(state), len(UNITS)))
        types[:, [UNITS.index(name) for name in names]] = bits if bits.size else 1
        # A side without shields has no such column, which sums to zero.
        return _Units(health[:, 0], shield.sum(1), position * extent, types)

    state = game.get_state_dict()
    without_cooldown = np.delete(state["allies"], 1, axis=1)
    allies = side(without_cooldown, game.shield_bits_ally, roster.allies)
    enemies = side(state["enemies"], game.shield_bits_enemy, roster.enemies)
    return _Units(*map(np.concatenate, zip(allies, enemies, strict=True)))


def _others_seen(game: Game) -> Bool[np.ndarray, "agent other"]:
    """Read from the observation, since SMACv2's visibility matrix shows more than agents get."""
    vectors = np.array(game.get_obs())
    enemy_shape, ally_shape = game.get_obs_enemy_feats_size(), game.get_obs_ally_feats_size()
    ends = np.cumsum([game.get_obs_move_feats_size(), np.prod(enemy_shape), np.prod(ally_shape)])
    _, enemies, allies, _ = np.split(vectors, ends, axis=1)
    health = 4  # After a flag, the distance and the offset. An enemy's flag is not visibility.
    blocks = allies.reshape(len(vectors), *ally_shape), enemies.reshape(len(vectors), *enemy_shape)
    return np.hstack([block[..., health] > 0 for block in blocks])


def _target_rows(
    order: Int[np.ndarray, "agent row"], healers: Bool[np.ndarray, " agent"], targets: int
) -> Int[np.ndarray, "agent target"]:
    """Target j is enemy j, or ally j for a medivac. Spare actions, never legal, point at row 0."""
    agents, rows = order.shape
    target_rows = np.zeros((agents, targets), np.int32)
    target_rows[~healers, : rows - agents] = np.arange(agents, rows)
    target_rows[healers, :agents] = np.argsort(order[healers], axis=1)[:, : min(agents, targets)]
    return target_rows


def import_benchmark(package: str) -> ModuleType:
    """The `env` module of `smac` or `smacv2`, or an error that says how to get it."""
    try:
        return importlib.import_module(f"{package}.env")
    except (ImportError, TypeError) as error:  # A protobuf that is too new raises TypeError.
        if package == "smac" and getattr(error, "name", None) == "smac.env":
            cause = "The smac found here is another package: the one on PyPI is unrelated"
        else:
            cause = f"It cannot be imported here ({str(error).splitlines()[0].rstrip('.')})"
        raise InputError(
            f"{package} tasks need oxwhirl's {package} package. {cause}. Its protobuf conflicts "
            "with the jaxmarl extra's, so make a new virtual environment and, in a clone of ma2rl, "
            f"run: pip install -e . git+https://github.com/oxwhirl/{package}.git "
            "(see docs/starcraft.md)"
        ) from error


def _check_installed(map_file: str, maps_from: str) -> None:
    """Look for the game as a launch would, without launching it."""
    from pysc2 import run_configs
    from pysc2.lib.sc_process import SC2LaunchError

    try:
        folder = Path(run_configs.get().data_dir)
    except (OSError, SC2LaunchError) as error:
        raise InputError(
            f"StarCraft II was not found ({error}). Install it (for Linux: "
            "https://github.com/Blizzard/s2client-proto#downloads) and set SC2PATH to its folder."
        ) from error
    path = folder / "Maps" / "SMAC_Maps" / f"{map_file}.SC2Map"
    if not path.is_file():
        raise InputError(
            f"The map {path} is missing. Get SMAC_Maps.zip from {maps_from} "
            f"and put its .SC2Map files in {path.parent}."
        )
