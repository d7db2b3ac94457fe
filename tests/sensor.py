"""A host simulator whose agents get a list of beacons, in an order of its own."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

FEATURES = ["self", "beacon", "dx", "dy"]


class Sensor(ParallelEnv):
    """Agents walk on a line. `fault` spoils the ids from the third step on."""

    def __init__(self, beacons=5, order="shuffled", ids=True, fault=""):
        self.beacons, self.order, self.ids, self.fault = beacons, order, ids, fault
        self.possible_agents = ["a", "b"]
        geometry = {"offset": ["dx", "dy"]}
        self.metadata = {"name": "sensor", "features": FEATURES, "geometry": geometry}
        self.metadata["counted"] = ["beacon"]

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.rng, self.agents, self.time = np.random.default_rng(seed), ["a", "b"], 0
        self.places = self.rng.uniform(-3, 3, (self.beacons, 2))
        self.stands = {agent: self.rng.uniform(-1, 1, 2) for agent in self.agents}
        return self.look(), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.time += 1
        for agent, action in actions.items():
            self.stands[agent][0] += 0.1 * (action - 1)
        paid = {a: -np.abs(self.places - self.stands[a]).sum(1).min() for a in actions}
        self.agents = self.agents if self.time < 8 else []
        flags = (dict.fromkeys(actions, each) for each in (False, not self.agents))
        return self.look(), paid, *flags, {agent: {} for agent in actions}

    def look(self):
        return {agent: self.table(stand) for agent, stand in self.stands.items()}

    def table(self, stand):
        visible = self.rng.random(self.beacons) < 0.6
        order = self.rng.permutation(self.beacons)
        order = order if self.order == "shuffled" else np.sort(order)
        rows = [[0, 1, *(place - stand)] for place in self.places[order]]
        seen = {"entities": np.float32([[1, 0, 0, 0], *rows]), "visible": [True, *visible[order]]}
        ids, fault = [0, *(100 + order)], self.fault if self.time > 2 else ""
        ids[1] = {"repeated": ids[2], "negative": -2, "huge": 2**40}.get(fault, ids[1])
        return seen | ({"ids": ids} if self.ids and fault != "missing" else {})
