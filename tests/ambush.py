"""A fight whose story is fixed, in which nobody moves.

Agents 0 and 2 attack foe 0, and agent 1 attacks foe 1. Foe 1 is dead from step 2, agent 0 from
step 3, and the fight ends at step 4.
"""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

AGENTS, FOES = 3, 2
PLACES = np.array([[0, 0], [0.1, 0.4], [0.3, 0.9], [0.9, 0.2], [0.7, 0.8]])
DIES_AT = np.array([3, np.inf, np.inf, np.inf, 2])
LAST_STEP = 4
SIGHT = 0.93  # Agent 0 sees neither agent 2 nor foe 1.


class Ambush(ParallelEnv):
    def __init__(self, ending="lost", position=True, blind=False, corpses=False, notes=""):
        """If `blind`, hidden rows are zeros. With `corpses`, the dead keep their rows."""
        self.ending, self.blind, self.corpses = ending, blind, corpses
        self.possible_agents = list(range(AGENTS))
        self.metadata = {
            "name": "ambush",
            "features": ("self", "friend", "foe", "dx", "dy", "x", "y", "health"),
            "own_actions": ["wait"],
            "target_rows": [AGENTS, AGENTS + 1],
            "geometry": {"offset": ("dx", "dy")} | ({"position": ("x", "y")} if position else {}),
        }

    def action_space(self, agent):
        return spaces.Discrete(1 + FOES)

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return {agent: self.observe(agent) for agent in self.agents}, self.infos(self.agents)

    def step(self, actions):
        self.time += 1
        team, over = self.agents, self.time == LAST_STEP
        cut = over and self.ending == "cut"
        self.agents = [agent for agent in team if not over and self.time < DIES_AT[agent]]
        return (
            {agent: self.observe(agent) for agent in team},
            dict.fromkeys(self.possible_agents, -0.0013 * over),
            {agent: agent not in self.agents and not cut for agent in team},
            dict.fromkeys(team, cut),
            self.infos(team),
        )

    def infos(self, team):
        won = self.time == LAST_STEP and self.ending == "won"
        return {agent: {"won": won} for agent in team}

    def observe(self, agent):
        # Teammates come in reverse, so a row's number does not give away who is in it.
        mates = [mate for mate in reversed(range(AGENTS)) if mate != agent]
        order = [agent, *mates, *range(AGENTS, AGENTS + FOES)]
        offsets, living = PLACES[order] - PLACES[agent], self.time < DIES_AT[order]
        flags = np.repeat(np.eye(3), [1, AGENTS - 1, FOES], axis=0)
        entities = np.column_stack([flags, offsets, PLACES[order], living])
        visible = living & (np.hypot(*offsets.T) < SIGHT)
        listed = visible if self.blind else living | self.corpses
        foe = agent % FOES
        action = 1 + foe if living[AGENTS + foe] else 0
        return {
            "entities": (entities * listed[:, None]).astype(np.float32),
            "visible": visible,
            "action_mask": np.arange(1 + FOES) == action,
        }
