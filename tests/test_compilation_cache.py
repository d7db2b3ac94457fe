import functools
import os
import pickle
import stat

import jax
import numpy as np
import pytest
from helpers import python

from ma2rl.backend import compilation_cache, programs
from ma2rl.core import own_code
from ma2rl.objectives.ppo import clipped_surrogate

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


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The default cache, not yet chosen, for a user whose files are open to all."""
    before, umask = jax.config.values["jax_compilation_cache_dir"], os.umask(0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    jax.config.update("jax_compilation_cache_dir", None)
    yield tmp_path / "ma2rl"
    jax.config.update("jax_compilation_cache_dir", before)
    os.umask(umask)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def become_another_user(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)


def test_the_default_folder_is_private(folder):
    compilation_cache.enable()
    assert jax.config.values["jax_compilation_cache_dir"] == str(folder)
    assert mode(folder) == 0o700


def test_an_open_folder_is_closed_and_loses_what_others_could_have_written(folder):
    folder.mkdir(0o777)
    (folder / "safe-cache").touch(0o644)
    (folder / "open-cache").touch(0o664)
    compilation_cache.enable()
    assert mode(folder) == 0o700
    assert list(folder.iterdir()) == [folder / "safe-cache"]


def test_another_users_folder_is_left_alone(folder, monkeypatch):
    folder.mkdir(0o755)
    become_another_user(monkeypatch)
    with pytest.warns(UserWarning, match="Others can write"):
        compilation_cache.enable()
    assert jax.config.values["jax_compilation_cache_dir"] is None
    assert mode(folder) == 0o755


@pytest.mark.parametrize("fault", ["open file", "open folder", "another's"])
def test_nothing_that_another_could_have_written_is_unpickled(fault, tmp_path, monkeypatch):
    store, loaded, loads = tmp_path / "store", [], pickle.loads
    monkeypatch.setenv(own_code.STORING_VARIABLE, "1")
    monkeypatch.setattr(programs, "FOLDER", store)
    monkeypatch.setattr(pickle, "loads", lambda content: loaded.append(1) or loads(content))

    def unpickles():
        loaded.clear()
        program = programs.Program(functools.partial(clipped_surrogate, clip=0.25))
        assert program(np.float32(2), np.float32(1)) == -1.25
        return bool(loaded)

    assert [unpickles(), unpickles()] == [False, True]
    (entry,) = store.iterdir()
    assert (mode(store), mode(entry)) == (0o700, 0o600)
    if fault == "open file":
        entry.chmod(0o660)
    elif fault == "open folder":  # On a file system whose modes are fixed.
        store.chmod(0o777)
        monkeypatch.setattr(type(store), "chmod", lambda *_: None)
    else:
        become_another_user(monkeypatch)
    assert [unpickles(), unpickles()] == [False, fault == "open file"]
