"""Held noise, by which training meets the deadlocks of greedy play."""

import contextlib

import jax
import numpy as np
import pytest
import toys
from helpers import TINY
from numpy.random import default_rng

import ma2rl
from ma2rl.backend.keys import Stream, key_data
from ma2rl.backend.placement import Placement
from ma2rl.core.settings import LearnSettings, RunSettings
from ma2rl.core.trees import stack, take
from ma2rl.envs import make_env
from ma2rl.play.acting import Actor
from ma2rl.play.sources import open_collectors


@pytest.mark.parametrize("task", ["gym:CartPole-v1", "spread:1,time_limit=4"])
def test_held_noise_repeats_a_draw_through_a_rollout(task):
    pytest.importorskip("gymnasium")
    run, envs = RunSettings(in_process=True), 64
    env = make_env(task, run)
    network = toys.Reactive(len(env.layout.features), env.layout.own_scores, default_rng(0))
    indifferent = jax.tree.map(np.zeros_like, network)
    actor = Actor(stack([indifferent]), None, env.layout, sample=True)
    keys, held = key_data(0, Stream.ROLLOUT, count=envs)[None], np.arange(envs)[None] % 2 == 1
    (collector,), simulators = open_collectors(
        [env], envs, LearnSettings(envs=envs), Placement(1, 1), run
    )
    with contextlib.closing(simulators):
        slots = stack([collector.blank_slots(take(actor, 0), envs)])
        collector.trace(actor, slots, keys)
        collector.compile()
        actions = np.asarray(collector(actor, slots, keys, held)[1].decision.action)[0, ..., 0]
    assert ((actions == actions[0]).all(0) == held[0]).all()
    assert len(set(actions[0, held[0]])) == env.layout.own_scores


def test_training_scores_leave_out_the_environments_that_hold_their_noise():
    ended = []

    def count(update):
        ended.append(update.metrics["train"]["spread:1,time_limit=4"]["episodes"])

    how = {"algo": toys.ALGORITHM, "progress": False, "callback": count, **TINY}
    ma2rl.train("spread:1,time_limit=4", steps=320, **how)
    assert ended == [8] * 7 + [4] * 3
