"""Two guessers and a hider. A guesser that names the hider's place takes a point from it."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

PLACES, ROUNDS = 3, 4


class Duel(ParallelEnv):
    def __init__(self):
        self.metadata = {"name": "duel"}
        self.possible_agents = ["guesser_0", "guesser_1", "hider"]

    def observation_space(self, agent):
        return spaces.Discrete(ROUNDS + 1)

    def action_space(self, agent):
        return spaces.Discrete(PLACES)

    def reset(self, seed=None, options=None):
        self.agents, self.round = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, 0), {agent: {} for agent in self.agents}

    def step(self, actions):
        agents, self.round = self.agents, self.round + 1
        found = np.array([actions[agent] == actions["hider"] for agent in agents[:2]], float)
        over = dict.fromkeys(agents, self.round == ROUNDS)
        self.agents = [] if self.round == ROUNDS else agents
        rewards = dict(zip(agents, [*found, -found.sum()], strict=True))
        never, infos = dict.fromkeys(agents, False), {agent: {} for agent in agents}
        return dict.fromkeys(agents, self.round), rewards, over, never, infos


def by_the_clock(agent, observation):
    return observation % PLACES


class Auction(Duel):
    """Two alike sides. The higher bid wins a point, and the info tells the other's last bid."""

    def __init__(self, rounds=ROUNDS):
        self.rounds = rounds
        self.metadata = {"name": "auction"}
        self.possible_agents = ["left", "right"]

    def step(self, actions):
        agents, self.round = self.agents, self.round + 1
        other = dict(zip(agents, (actions[agent] for agent in agents[::-1]), strict=True))
        rewards = {agent: float(np.sign(actions[agent] - other[agent])) for agent in agents}
        over = dict.fromkeys(agents, self.round == self.rounds)
        self.agents = [] if self.round == self.rounds else agents
        infos = {agent: {"their_bid": other[agent]} for agent in agents}
        return dict.fromkeys(agents, self.round), rewards, over, dict.fromkeys(agents, False), infos
