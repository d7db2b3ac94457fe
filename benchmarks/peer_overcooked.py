"""Runs JaxMARL's IPPO script for Overcooked, unchanged, and prints a JSON line per update.

Start it with a Python that has the script's own dependencies.
"""

import argparse
import json
import runpy
import time
from pathlib import Path
from typing import Any

SCRIPT = "baselines/IPPO/ippo_ff_overcooked.py"
SETTINGS = "baselines/IPPO/config/ippo_ff_overcooked.yaml"


def main() -> None:
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("layout")
    parser.add_argument("--seed", type=int, required=True)
    arguments = parser.parse_args()

    script = runpy.run_path(str(arguments.checkout / SCRIPT))
    omegaconf, jax = script["OmegaConf"], script["jax"]
    config = omegaconf.to_container(omegaconf.load(arguments.checkout / SETTINGS))
    config["ENV_KWARGS"]["layout"] = script["overcooked_layouts"][arguments.layout]

    def log(metrics: dict[str, Any]) -> None:
        steps, mean = int(metrics["env_step"]), float(metrics["returned_episode_returns"])
        line = {"steps": steps, "seconds": round(time.monotonic() - began, 1), "return": mean}
        print(json.dumps(line), flush=True)

    script["wandb"].log = log
    train = jax.jit(script["make_train"](config))
    jax.block_until_ready(train(jax.random.PRNGKey(arguments.seed)))


if __name__ == "__main__":
    main()
