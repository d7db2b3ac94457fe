from helpers import python

CUT_AND_COMPILE = """
import contextlib, io, os, pathlib, sys, warnings
os.environ["XDG_CACHE_HOME"] = sys.argv[1]
os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
import jax
from ma2rl.backend import runtime

runtime.prepare()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

def compile_afresh():
    jax.clear_caches()
    jax.jit(lambda x: x + 1).lower(1.0).compile()

compile_afresh()
(entry,) = pathlib.Path(sys.argv[1], "ma2rl").iterdir()
entry.write_bytes(cut := entry.read_bytes()[:100])
with contextlib.redirect_stderr(sys.stdout):
    compile_afresh()
    warnings.warn("Any other warning")
assert len(entry.read_bytes()) > len(cut)
jax.config.update("jax_raise_persistent_cache_errors", True)
compile_afresh()
"""


def test_a_cut_entry_is_written_anew_without_a_warning(tmp_path):
    (warning,) = python(CUT_AND_COMPILE, tmp_path).splitlines()
    assert warning.endswith("Any other warning")
