"""Files of every released format must always open.

A format that has not been released may be made again, from the repository's root:

    python tests/test_formats.py

That trains for two updates, and records what the policy then does. A released one never is.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY, command, train

from ma2rl.envs import make_env
from ma2rl.policy import load_policy
from ma2rl.policy.file import POLICY_FORMAT
from ma2rl.run.folder import RunFolder, read_metrics
from ma2rl.run.trainer import Trainer

FIXTURES = Path(__file__).parent / "fixtures"
SMALL = {"width": 4, "heads": 2, "hidden": 8, "latent": 2, "memory": 4, "skills": 2}

every_format = pytest.mark.parametrize(
    "folder", [FIXTURES / f"format-{version + 1}" for version in range(POLICY_FORMAT.version)]
)


def behaviour(folder):
    """Actions and memory over three steps of fixed rows."""
    policy, rng = load_policy(folder / "run" / "policy.safetensors"), np.random.RandomState(0)
    actions, memory = [], None
    for _ in range(3):
        entities = rng.normal(size=(8, 6, len(policy.layout.features)))
        visible = (rng.rand(8, 6) < 0.7) | (np.arange(6) == 0)
        action, memory = policy.act(entities, visible, memory)
        actions.append(action.tolist())
    return {"actions": actions, "memory": memory.tolist()}


@every_format
def test_the_policy_acts_as_it_did(folder):
    now, then = behaviour(folder), json.loads((folder / "behaviour.json").read_bytes())
    assert now["actions"] == then["actions"]
    np.testing.assert_allclose(now["memory"], then["memory"], atol=1e-4)


@every_format
def test_the_run_is_finished_and_its_checkpoint_restores(folder, tmp_path, capsys):
    run = RunFolder(Path(shutil.copytree(folder / "run", tmp_path / "run")))
    assert command("train", "--config", run.path / "config.toml", "--out", run.path) == 0
    assert "already finished" in capsys.readouterr().err
    assert read_metrics(run.path)[-1]["steps"] == run.position().steps == 64

    settings = run.settings()
    trainer = Trainer([make_env("spread:2")], settings.learn, [0], settings.run)
    state = run.restore(trainer.initial_state(load_policy(run.path)))
    assert state.slots[0].running.all()


if __name__ == "__main__":
    newest = FIXTURES / f"format-{POLICY_FORMAT.version}"
    shutil.rmtree(newest, ignore_errors=True)
    train(newest / "run", tasks=["spread:2"], steps=64, **TINY, **SMALL)
    (newest / "run" / ".lock").unlink(missing_ok=True)
    (newest / "behaviour.json").write_text(json.dumps(behaviour(newest)) + "\n")
