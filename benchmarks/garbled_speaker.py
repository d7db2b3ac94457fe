"""Whether a speaker's messages matter: its team's return, and that with its words drawn at random.

python benchmarks/garbled_speaker.py runs/benchmark/ma2rl/mpe-speaker-listener/seed-*
"""

import sys

import numpy as np
from mpe2 import simple_speaker_listener_v4

import ma2rl

EPISODES, SPEAKER = 64, "speaker_0"


def mean_return(policy: ma2rl.Policy, *, garbled: bool) -> float:
    env, rng, total = simple_speaker_listener_v4.parallel_env(), np.random.default_rng(0), 0.0
    team = policy.team(env, sample=False)
    for episode in range(EPISODES):
        observations, infos = env.reset(seed=episode)
        team.reset()
        while env.agents:
            actions = team.act(observations, infos)
            if garbled:
                actions[SPEAKER] = int(rng.integers(env.action_space(SPEAKER).n))
            observations, rewards, _, _, infos = env.step(actions)
            total += np.mean(list(rewards.values()))
    return total / EPISODES


if __name__ == "__main__":
    for run in sys.argv[1:]:
        own, random = (mean_return(ma2rl.load(run), garbled=each) for each in (False, True))
        print(f"{run}: {own:.1f}, and {random:.1f} with random words")
