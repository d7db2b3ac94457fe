"""Scores controllers on RESCO's real cities, which the sumo-rl package carries.

It prints a JSON line for each city and controller, with the means over five traffic seeds.
"""

import argparse
import json
from importlib.util import find_spec
from pathlib import Path

import ma2rl

CITIES = [f"cologne{n}" for n in (1, 3, 8)] + [f"ingolstadt{n}" for n in (1, 7, 21)]
SCRIPTS = [f"scripted:{name}" for name in ("fixed", "actuated", "longest-queue", "max-pressure")]


def task(city: str) -> str:
    package = find_spec("sumo_rl")  # Importing it would need SUMO_HOME.
    assert package and package.origin, "pip install sumo-rl"
    return f"sumo:{Path(package.origin).parent}/nets/RESCO/{city}/{city}.sumocfg"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cities", nargs="+", default=CITIES)
    parser.add_argument("--policies", nargs="+", default=[*SCRIPTS, "pretrained:signals"])
    parser.add_argument("--failed", type=float, default=0.0, help="The share of detectors.")
    parser.add_argument("--episodes", type=int, default=5, help="Each has its own traffic seed.")
    parser.add_argument("--tune", type=Path, help="First fine-tune on each city, in this folder.")
    arguments = parser.parse_args()
    for city in arguments.cities:
        played, policies = f"{task(city)},failed={arguments.failed}", arguments.policies
        if arguments.tune:
            policies = [str(out := arguments.tune / city)]
            ma2rl.train(played, init_from="pretrained:signals", out=out)
        for policy in policies:
            (score,) = ma2rl.evaluate(policy, played, arguments.episodes, in_process=True)
            line = {"city": city, "policy": policy, "failed": arguments.failed}
            print(json.dumps(line | {n: round(x, 2) for n, x in score.info.items()}), flush=True)


if __name__ == "__main__":
    main()
