"""Robots serve orders in a warehouse: a PettingZoo task with hidden rows and targeted actions.

Orders wait at stations until they expire. A robot sees only what is near it. It can drive in any
of four directions, or head for an order that it sees, which it serves on arrival. A served or
expired order is replaced by a new one elsewhere. The return is orders served per robot.

    ma2rl check-env examples/warehouse.py:make
    ma2rl train --tasks examples/warehouse.py:make,robots=3 --out runs/warehouse
    python examples/warehouse.py runs/warehouse
"""

import sys

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

import ma2rl

FEATURES = ["self", "robot", "order", "dx", "dy", "distance", "time_left", "x", "y"]
MOVES = {"east": (1, 0), "west": (-1, 0), "north": (0, 1), "south": (0, -1)}
SIGHT = 1.0
SPEED = 0.2
PATIENCE = 20  # Steps for which an order waits
SHIFT = 40  # Steps in an episode


class Warehouse(ParallelEnv):
    def __init__(self, robots):
        self.robots, self.orders = robots, 2 * robots
        self.side = np.sqrt(2 * robots)  # The floor grows with the team, so it is no more crowded.
        self.possible_agents = [f"robot_{index}" for index in range(robots)]
        # Each robot's rows: itself, the other robots, then the orders.
        rows = robots + self.orders
        self.row_order = np.array([[own, *np.delete(range(rows), own)] for own in range(robots)])
        self.metadata = {
            "name": "warehouse",
            "target_rows": list(range(robots, rows)),
            "features": FEATURES,
            "own_actions": list(MOVES),
            "geometry": {"offset": ("dx", "dy"), "distance": "distance"},
        }
        self.actions = spaces.Discrete(len(MOVES) + self.orders)
        self.observations = spaces.Dict(
            entities=spaces.Box(-np.inf, np.inf, (rows, len(FEATURES))),
            visible=spaces.MultiBinary(rows),
            action_mask=spaces.MultiBinary(int(self.actions.n)),
        )

    def action_space(self, agent):
        return self.actions

    def observation_space(self, agent):
        return self.observations

    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(seed)
        self.agents, self.time = list(self.possible_agents), 0
        self.robot_places = self.rng.uniform(0, self.side, (self.robots, 2))
        self.order_places = self.rng.uniform(0, self.side, (self.orders, 2))
        self.time_left = self.rng.integers(1, PATIENCE + 1, self.orders)
        return self.observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        served = np.zeros(self.orders, bool)
        moves = list(MOVES.values())
        for place, agent in zip(self.robot_places, self.agents, strict=True):
            order = actions[agent] - len(moves)
            if order < 0:
                place += SPEED * np.array(moves[actions[agent]])
            else:
                way = self.order_places[order] - place
                distance = np.hypot(*way)
                place += way * SPEED / max(distance, SPEED)
                served[order] |= distance <= SPEED
        self.robot_places = self.robot_places.clip(0, self.side)

        self.time += 1
        self.time_left -= 1
        gone = served | (self.time_left == 0)
        self.order_places[gone] = self.rng.uniform(0, self.side, (gone.sum(), 2))
        self.time_left[gone] = PATIENCE

        observations, team = self.observe(), self.agents
        if self.time == SHIFT:
            self.agents = []
        rewards = dict.fromkeys(team, served.sum() / self.robots)
        # The end of a shift is a time limit, so it is a truncation and not a termination.
        terminations, truncations = dict.fromkeys(team, False), dict.fromkeys(team, not self.agents)
        return observations, rewards, terminations, truncations, {agent: {} for agent in team}

    def observe(self):
        robots = self.robots
        places = np.concatenate([self.robot_places, self.order_places])
        offsets = places[self.row_order] - self.robot_places[:, None]
        distances = np.hypot(offsets[..., 0], offsets[..., 1])

        # Hidden rows get their true values too. Only training reads them.
        entities = np.zeros((*distances.shape, len(FEATURES)), np.float32)
        entities[:, 0, 0] = entities[:, 1:robots, 1] = entities[:, robots:, 2] = 1
        entities[..., 3:5], entities[..., 5] = offsets, distances
        entities[:, robots:, 6] = self.time_left / PATIENCE
        entities[:, 0, 7:9] = 2 * self.robot_places / self.side - 1

        visible = distances <= SIGHT
        legal = np.concatenate([np.ones((robots, len(MOVES)), bool), visible[:, robots:]], axis=1)
        return {
            agent: {"entities": entities[i], "visible": visible[i], "action_mask": legal[i]}
            for i, agent in enumerate(self.agents)
        }


def make(robots=3):
    return Warehouse(robots)


def script(entities, visible, memory, *, action_mask, target_rows):
    """Head for the nearest order in sight that can be reached in time, or else for the centre."""
    orders = entities[:, target_rows]
    distance, steps_left = orders[..., 5], PATIENCE * orders[..., 6]
    worthwhile = visible[:, target_rows] & (distance <= SPEED * steps_left)
    nearest = len(MOVES) + np.where(worthwhile, distance, np.inf).argmin(-1)
    inwards = (-entities[:, 0, 7:9] @ np.transpose(list(MOVES.values()))).argmax(-1)
    return np.where(worthwhile.any(-1), nearest, inwards), memory


def play(act, env, seed):
    """One episode's return, where `act` is `policy.act` or anything like it."""
    observations, _ = env.reset(seed=seed)
    memory, total = None, 0.0
    while env.agents:
        entities, visible, legal = (
            np.stack([observations[agent][key] for agent in env.agents])
            for key in ("entities", "visible", "action_mask")
        )
        targets = env.metadata["target_rows"]
        actions, memory = act(entities, visible, memory, action_mask=legal, target_rows=targets)
        observations, rewards, *_ = env.step(dict(zip(env.agents, actions, strict=True)))
        total += np.mean(list(rewards.values()))
    return total


def compare(policy, episodes=200):
    """Print the policy's and the script's returns on the same episodes, with 95% intervals."""
    for robots in (3, 9):
        for name, act in (("policy", policy.act), ("script", script)):
            returns = [play(act, make(robots), seed) for seed in range(episodes)]
            margin = 1.96 * np.std(returns, ddof=1) / np.sqrt(episodes)
            print(f"{robots} robots, {name}: {np.mean(returns):.2f} ± {margin:.2f} orders a robot")


if __name__ == "__main__":
    compare(ma2rl.load(sys.argv[1] if sys.argv[1:] else "runs/warehouse"))
