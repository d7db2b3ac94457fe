"""A `StarCraft2Env` that plays back recorded episodes, whatever legal actions it is given."""

import functools
import gzip
import json
import os
from pathlib import Path

import numpy as np


@functools.cache
def load_traces(path):
    return json.loads(gzip.decompress(Path(path).read_bytes()))


class StarCraft2Env:
    """Worker processes use it too, so it is steered by environment variables.

    RECORDED_TRACES is the recording. Each launch crashes at its step RECORDED_CRASH_AT, if set.
    Every launch, crash and close adds a line to RECORDED_LOG.
    """

    def __init__(self, map_name, seed, continuing_episode=False):
        trace = load_traces(os.environ["RECORDED_TRACES"])[map_name]
        vars(self).update(trace["attributes"])
        self.n_actions = trace["env_info"]["n_actions"]
        self.force_restarts = 0
        self._steps, self._continuing = trace["steps"], continuing_episode
        self._episodes = self._played = 0

    def reset(self):
        if not self._episodes:
            _log("launch")
        self._time = 0
        return self.get_obs(), self._steps[0]["state"]

    def step(self, actions):
        for legal, action in zip(self.get_avail_actions(), actions, strict=True):
            assert legal[action], f"the action {action} is not available"
        self._played += 1
        if self._played == int(os.environ.get("RECORDED_CRASH_AT", 0)):
            _log("crash")
            self.force_restarts += 1
            return 0, True, {}
        self._time += 1
        step, ended = self._steps[self._time], self._time == len(self._steps) - 1
        self._episodes += ended
        # A recording that stops before the battle does stands for a time limit.
        timed_out = ended and not step["terminated"] and self._continuing
        return step["reward"], ended, step["info"] | ({"episode_limit": True} if timed_out else {})

    def close(self):
        _log("close")

    def get_obs(self):
        return list(np.array(self._steps[self._time]["obs"], np.float32))

    def get_state_dict(self):
        return {side: np.array(self._steps[self._time][side]) for side in ("allies", "enemies")}

    def get_avail_actions(self):
        return self._steps[self._time]["avail_actions"]

    def get_obs_move_feats_size(self):
        return 4

    def get_obs_enemy_feats_size(self):
        return self.n_enemies, 5 + self.shield_bits_enemy + self.unit_type_bits

    def get_obs_ally_feats_size(self):
        return self.n_agents - 1, 5 + self.shield_bits_ally + self.unit_type_bits


def _log(event):
    with Path(os.environ["RECORDED_LOG"]).open("a") as log:
        print(event, file=log)
