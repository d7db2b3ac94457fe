"""Runs JaxMARL's recurrent MAPPO script for SMAX, unchanged, and logs a JSON line per update.

Start it with a Python that has the script's own dependencies. It never returns early: the
caller stops it once it has seen enough.
"""

import argparse
import json
import runpy
from pathlib import Path
from typing import Any

SCRIPT = "baselines/MAPPO/mappo_rnn_smax.py"
SETTINGS = "baselines/MAPPO/config/mappo_homogenous_rnn_smax.yaml"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("log", type=Path)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--envs", type=int, required=True)
    arguments = parser.parse_args()

    script = runpy.run_path(str(arguments.checkout / SCRIPT))
    omegaconf, jax = script["OmegaConf"], script["jax"]
    config = omegaconf.to_container(omegaconf.load(arguments.checkout / SETTINGS))
    config["NUM_ENVS"] = arguments.envs
    steps_per_update = arguments.envs * config["NUM_STEPS"]

    def log(metrics: dict[str, Any]) -> None:
        # The script labels an update with the steps taken before it.
        steps = int(metrics["env_step"]) + steps_per_update
        line = {"steps": steps, "win_rate": float(metrics["win_rate"])}
        with arguments.log.open("a", encoding="utf-8") as file:
            print(json.dumps(line), file=file)

    script["wandb"].log = log
    train = jax.jit(script["make_train"](config))
    jax.block_until_ready(train(jax.random.PRNGKey(arguments.seed)))


if __name__ == "__main__":
    main()
