"""The branches that a GPU takes, forced to run here."""

import pytest
from helpers import TINY, assert_trees_close, train
from safetensors.numpy import load_file

from ma2rl.backend import runtime, slices

pytestmark = pytest.mark.long


def test_a_run_ends_where_it_does_on_a_cpu(tmp_path, retrace):
    """A CPU draws this task's starts one at a time, and here takes every batch in slices.

    An accelerator also makes its updates in one call.
    """
    retrace(slices, "SLICE_ROWS", 16)
    settings = TINY | {"tasks": "smax:smacv2_2_units,time_limit=9", "algo": "asn", "steps": 96}
    on_cpu = train(tmp_path / "cpu", **settings)
    retrace(runtime, "on_cpu", lambda: False)
    forced = train(tmp_path / "forced", **settings)
    ours, theirs = (load_file(each / "checkpoint.safetensors") for each in (forced, on_cpu))
    assert_trees_close(ours, theirs, 1e-3)
