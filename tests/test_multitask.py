import learning
import numpy as np
import pytest
import toys
from helpers import TINY, assert_trees_close, command, flags, metrics, train
from skirmish import quick_jit

from ma2rl.core.settings import LearnSettings
from ma2rl.core.types import Size
from ma2rl.learners import groups
from ma2rl.learners.base import UpdateConfig
from ma2rl.learners.groups import group_tasks
from ma2rl.learners.ppo import PPO

pytestmark = pytest.mark.usefixtures("with_toys")

NETWORKS = toys.ALGORITHM.build(toys.LAYOUT, None, None, np.random.default_rng(0))


def test_twenty_sizes_share_at_most_four_groups_with_little_padding():
    sizes = [Size(n, 2 * n, n // 2) for n in np.random.default_rng(0).permutation(range(2, 22))]
    found = group_tasks(sizes)

    assert len(found) <= 4
    assert sorted(task for group in found for task in group.tasks) == list(range(20))
    for group in found:
        assert group.size == tuple(np.max([sizes[task] for task in group.tasks], axis=0))
    padded = sum(len(group.tasks) * group.size.agents * group.size.rows for group in found)
    assert padded < 1.4 * sum(size.agents * size.rows for size in sizes)


def test_equal_sizes_share_a_group_and_a_small_task_does_not_pay_for_a_large_one():
    found = group_tasks([Size(2, 4), Size(50, 100), Size(2, 4)])
    assert sorted(sorted(group.tasks) for group in found) == [[0, 2], [1]]


@pytest.mark.parametrize("tasks", [2, 3, 7, 20])
@pytest.mark.parametrize(("horizon", "minibatches"), [(32, 8), (24, 4), (8, 16)])
def test_every_minibatch_can_hold_an_equal_share_of_every_task(tasks, horizon, minibatches):
    settings = LearnSettings(envs=64, horizon=horizon, chunk=8, minibatches=minibatches)
    envs = settings.envs_per_task(tasks)
    assert envs * tasks >= 64
    assert envs * (horizon // 8) % minibatches == 0


def gradients(rollouts, sizes):
    """Both networks', in one update's only gradient step, read from Adam's first moment."""
    settings = LearnSettings(
        envs=4, horizon=6, chunk=3, minibatches=1, epochs=1, max_gradient_norm=1e6
    )
    config = UpdateConfig(settings, PPO(), {}, groups=group_tasks(sizes))
    state, _ = quick_jit(lambda rollouts: learning.update(config, NETWORKS, rollouts))(rollouts)
    return 10 * np.concatenate([adam.mu for adam in state.optimisers.values()])


def test_tasks_weigh_the_same_whatever_their_size_reward_or_group(monkeypatch):
    rng, sizes = np.random.default_rng(0), [Size(2, 3), Size(9, 10), Size(3, 4)]
    rollouts = [toys.random_rollout(rng, NETWORKS.actor, toys.LAYOUT, size, 6, 4) for size in sizes]
    rollouts = [learning.as_collected(each, chunk=3) for each in rollouts]
    rollouts[1].outcome.reward[:] *= 1000
    alone = [gradients([rollout], [size]) for rollout, size in zip(rollouts, sizes, strict=True)]

    monkeypatch.setattr(groups, "MAX_GROUPS", 2)
    monkeypatch.setattr(groups, "TOLERATED_PADDING", 0)
    assert sorted(len(group.tasks) for group in group_tasks(sizes)) == [1, 2]
    assert_trees_close(gradients(rollouts, sizes), np.mean(alone, axis=0), 1e-5)
    norms = np.linalg.norm(alone, axis=1)
    assert 0.01 < norms.min() <= norms.max() < 10 * norms.min()


def test_each_task_gets_its_own_metrics_and_steps_are_summed(tmp_path):
    # The first and last share a group, so the update sees the tasks in another order.
    tasks = ["toy:wage,agents=2", "toy:wage,agents=9", "toy:recall,agents=2"]
    lines = metrics(train(tmp_path, algo="toy", tasks=tasks, steps=144, **TINY))

    assert [line["steps"] for line in lines] == [48, 96, 144]
    for line, episodes in zip(lines, [4, 6, 6], strict=True):
        small, large, recall = (line["train"][task] for task in tasks)
        assert small == {"episodes": episodes, "return_mean": 6, "win_rate": None}
        assert large == {"episodes": episodes, "return_mean": 27, "win_rate": None}
        assert 0 <= recall["win_rate"] <= recall["return_mean"] <= 1


def test_a_run_is_scored_only_on_families_that_it_trains_on(tmp_path, capsys):
    tasks = {"tasks": "spread:2", "eval_tasks": "toy:wage"}
    assert command("train", *flags(out=tmp_path / "run", **tasks)) == 2
    message = capsys.readouterr().err
    assert all(word in message for word in ("spread", "toy:wage", "famil"))
    assert not (tmp_path / "run").exists()
