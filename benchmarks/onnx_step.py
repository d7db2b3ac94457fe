"""Times one step of an exported policy on one core. It needs only NumPy and onnxruntime.

The team faces as many other entities as it has members, and those are its targets, if it has any.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import onnxruntime

WARM_UP, STEPS = 200, 5000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a file from `ma2rl export`")
    parser.add_argument("--agents", type=int, default=10)
    arguments = parser.parse_args()
    agents = arguments.agents

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(arguments.model, options, ["CPUExecutionProvider"])
    lengths = {"batch": agents, "rows": 2 * agents, "targets": agents}
    shapes = {
        each.name: [lengths.get(axis, axis) for axis in each.shape] for each in session.get_inputs()
    }
    rng, rows = np.random.default_rng(0), shapes["visible"][1]
    feed = {
        "entities": rng.uniform(size=shapes["entities"]).astype(np.float32),
        "visible": (rng.random(shapes["visible"]) < 0.5) | (np.arange(rows) == 0),
        "memory": np.zeros(shapes["memory"], np.float32),
    }
    if "target_rows" in shapes:
        feed["target_rows"] = np.arange(rows - shapes["target_rows"][0], rows, dtype=np.int32)

    milliseconds = []
    for _ in range(WARM_UP + STEPS):
        start = time.perf_counter()
        _, feed["memory"] = session.run(["logits", "next_memory"], feed)
        milliseconds.append(1000 * (time.perf_counter() - start))
    median, slow = np.percentile(milliseconds[WARM_UP:], [50, 99]).round(4)
    result = {"agents": agents, "rows": rows, "median_ms": median, "p99_ms": slow}
    print(json.dumps(result | {"file_bytes": arguments.model.stat().st_size}))


if __name__ == "__main__":
    main()
