"""Tasks from other libraries, and the scripts that a learned team is compared with."""

import itertools
import math
import time
from typing import Any

import numpy as np
from pettingzoo.utils.wrappers import BaseParallelWrapper
from scipy.optimize import linear_sum_assignment

# As (line, column), in the order of MAgent2's actions: 13 moves, and then 8 attacks.
CELLS = list(itertools.product(range(-2, 3), repeat=2))
BATTLE_MOVES = np.array([cell for cell in CELLS if math.hypot(*cell) <= 2])
BATTLE_ATTACKS = np.array([cell for cell in CELLS if 0 < math.hypot(*cell) <= 1.5])
BATTLE_VIEW = 13
WITHIN_A_MOVE = np.hypot(*(np.indices((BATTLE_VIEW, BATTLE_VIEW)) - BATTLE_VIEW // 2)) <= 2
# Left, right, down, up and stay
PURSUIT_MOVES = np.array([(0, -1), (0, 1), (1, 0), (-1, 0), (0, 0)])
# The pistons' rods have the ball's colour, and stand in the other columns.
BALL_BLUE, BETWEEN_RODS = 221, np.flatnonzero((np.arange(120) + 8) % 40 < 16)


def mamujoco(robot: str = "HalfCheetah", agents: str = "2x3", **options: Any) -> Any:
    from gymnasium_robotics import mamujoco_v1

    return mamujoco_v1.parallel_env(robot, agents, **options)


def slowed(rate: float = 100) -> Any:
    """HalfCheetah, at so many steps a second."""
    return _Slowed(mamujoco(), rate)


class _Slowed(BaseParallelWrapper):
    def __init__(self, env: Any, rate: float) -> None:
        super().__init__(env)
        self._seconds = 1 / rate

    def step(self, actions: Any) -> Any:
        due = time.monotonic() + self._seconds
        answer = self.env.step(actions)
        time.sleep(max(due - time.monotonic(), 0))
        return answer


def battle(**options: Any) -> Any:
    """MAgent2's battle, unchanged but for a flag that says whether the other side is wiped out."""
    from magent2.environments import battle_v4

    return _WithVerdicts(battle_v4.parallel_env(**options))


class _WithVerdicts(BaseParallelWrapper):
    def step(self, actions: Any) -> Any:
        *answer, infos = self.env.step(actions)
        world = self.env.unwrapped
        red, blue = (world.env.get_num(side) for side in world.handles)
        winner = "red" if red and not blue else "blue" if blue and not red else None
        return *answer, {agent: {"won": agent.split("_")[0] == winner} for agent in infos}


def attack_nearest(agent: str, view: np.ndarray) -> int:
    """Strike the weakest neighbour, or close in on the nearest enemy, or else advance."""
    centre = len(view) // 2
    health = view[*(centre + BATTLE_ATTACKS).T, 4]
    if health.any():
        return len(BATTLE_MOVES) + int(np.where(health > 0, health, np.inf).argmin())
    enemies = np.argwhere(view[..., 3]) - centre
    goals = enemies if len(enemies) else np.array([(0, centre if "red" in agent else -centre)])
    distances = np.linalg.norm(goals - BATTLE_MOVES[:, None], axis=-1).min(1)
    taken = view[*(centre + BATTLE_MOVES).T][:, [0, 1, 3]].any(1) & BATTLE_MOVES.any(1)
    return int(np.where(taken, np.inf, distances).argmin())


def battle_rows(**options: Any) -> Any:
    """The same battle, with a row for each unit in an agent's view and each wall in its reach."""
    return _AsRows(battle(**options))


class _AsRows(BaseParallelWrapper):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.metadata = {
            "name": "battle_rows",
            "features": ["self", "wall", "ally", "enemy", "health", "dx", "dy", "distance"],
            "geometry": {"offset": ["dx", "dy"], "distance": "distance"},
            "counted": ["ally", "enemy"],
            "max_rows": min(len(env.possible_agents), BATTLE_VIEW**2) + len(BATTLE_MOVES),
        }

    def observation_space(self, agent: str) -> None:
        return None

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        views, infos = self.env.reset(seed, options)
        return {agent: _rows(view) for agent, view in views.items()}, infos

    def step(self, actions: Any) -> Any:
        views, *answer = self.env.step(actions)
        return {agent: _rows(view) for agent, view in views.items()}, *answer


def _rows(view: np.ndarray) -> dict[str, Any]:
    centre, kinds = BATTLE_VIEW // 2, view[..., [0, 1, 3]] > 0
    kinds[..., 0] &= WITHIN_A_MOVE
    kinds[centre, centre] = False
    cells = np.vstack([(centre, centre), np.argwhere(kinds.any(-1))])
    own, offsets = np.arange(len(cells)) == 0, cells[:, ::-1] - centre
    health = view[*cells.T][:, [2, 4]].sum(1)
    rows = np.column_stack([own, kinds[*cells.T], health, offsets, np.hypot(*offsets.T)])
    # A view does not say who is who.
    return {"entities": rows, "visible": np.ones(len(rows), bool), "ids": np.full(len(rows), -1)}


def attack_nearest_row(agent: str, seen: dict[str, Any]) -> int:
    """`attack_nearest`, on the view that the rows came from."""
    _, wall, ally, enemy, health, dx, dy, _ = seen["entities"].T
    view, cells = (
        np.zeros((BATTLE_VIEW, BATTLE_VIEW, 5)),
        np.array([dy, dx], int) + BATTLE_VIEW // 2,
    )
    view[*cells] = np.column_stack([wall, ally, ally * health, enemy, enemy * health])
    return attack_nearest(agent, view)


def surround(agent: str, view: np.ndarray) -> int:
    """Match the pursuers in sight to the sides of the evader that they can close in soonest.

    With too few for any, go to the others, or in a small group towards one corner.
    """
    walls, pursuers, evaders = np.pad(view, [(1, 1), (1, 1), (0, 0)]).transpose(2, 0, 1)
    here = np.full(2, len(walls) // 2)
    crowd = np.argwhere(pursuers).repeat(pursuers[pursuers > 0].astype(int), axis=0)
    # Those in one cell take its places by their numbers.
    places = np.flatnonzero((crowd == here).all(1))
    own, plans = places[int(agent.split("_")[1]) % len(places)], []
    for evader in np.argwhere(evaders):
        sides = np.array([side for side in evader + PURSUIT_MOVES[:4] if not walls[*side]])
        steps = abs(crowd[:, None] - sides).sum(-1)
        who, where = linear_sum_assignment(steps**2)
        if len(crowd) >= len(sides):
            goal = sides[where[who == own][0]] if own in who else evader
            plans.append(((steps[who, where] ** 2).sum(), *evader, *goal))
    if plans:
        goal = np.array(min(plans)[-2:])
    elif len(crowd) > 3:
        goal = crowd.mean(0)
    else:
        goal = here - [1 - walls[here[0] - 1, here[1]], 1 - walls[here[0], here[1] - 1]]
    return int(np.linalg.norm(goal - here - PURSUIT_MOVES, axis=1).argmin())


def tilt(agent: str, picture: np.ndarray) -> list[float]:
    """Rise behind the ball, and sink under it and ahead of it."""
    columns = BETWEEN_RODS[(picture[::4, BETWEEN_RODS, 2] == BALL_BLUE).any(0)]
    return [1.0 if len(columns) and columns.mean() < picture.shape[1] / 2 else -1.0]
