import os
import resource
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxinfer
from jaxinfer.engine.stats import Stats
from jaxinfer.runtime.compile import cache as compile_cache
from jaxinfer.runtime.compile.programs import Programs


@pytest.fixture
def hits(monkeypatch):
    def of_a_new_engine(folder, name="double"):
        monkeypatch.setenv("JAXINFER_CACHE_DIR", str(folder))
        stats = Stats()
        programs = Programs(jax.make_mesh((1,), ("x",)), "", stats)
        assert programs.run((name,), lambda x: 2 * x, np.int32(4)) == 8
        return stats.compile_cache_hits

    return of_a_new_engine


def test_a_damaged_or_unwritable_compile_cache_costs_only_time(hits, tmp_path):
    assert [hits(tmp_path), hits(tmp_path)] == [0, 1]
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert [hits(tmp_path), hits(tmp_path), hits(entry / "under a file")] == [0, 1, 0]


def test_a_failed_write_leaves_nothing(hits, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        hits(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == []


def test_the_programs_that_were_used_least_recently_are_evicted(hits, tmp_path, monkeypatch):
    for age, name in enumerate("ab"):
        before = set(tmp_path.iterdir())
        hits(tmp_path, name)
        (entry,) = set(tmp_path.iterdir()) - before
        os.utime(entry, (age, age))
    notes = tmp_path / "notes"
    notes.write_bytes(bytes(10**6))
    os.utime(notes, (0, 0))
    monkeypatch.setenv("JAXINFER_CACHE_BYTES", str(entry.stat().st_size * 5 // 2))
    assert [hits(tmp_path, name) for name in "acacb"] == [1, 0, 1, 1, 0]
    assert len(list(tmp_path.iterdir())) == 3 and notes.exists()
    monkeypatch.setenv("JAXINFER_CACHE_BYTES", "4G")
    with pytest.raises(ValueError, match="JAXINFER_CACHE_BYTES must be a whole number"):
        hits(tmp_path)


@pytest.mark.parametrize("traced", ["checkpoint/quantize.py", "kv_bundle.py", "runtime/sampling/draw.py"])
def test_an_upgrade_never_gets_the_old_codes_programs(hits, tmp_path, monkeypatch, traced):
    installed = shutil.copytree(jaxinfer.__path__[0], tmp_path / "jaxinfer")
    monkeypatch.setattr(jaxinfer, "__file__", str(installed / "__init__.py"))
    monkeypatch.setattr(compile_cache, "_source_digest", compile_cache._source_digest.__wrapped__)
    assert [hits(tmp_path / "cache"), hits(tmp_path / "cache")] == [0, 1]
    (installed / traced).write_text((installed / traced).read_text() + "CHANGED = True\n")
    assert hits(tmp_path / "cache") == 0


def test_programs_that_were_compiled_under_other_xla_flags_are_not_used(hits, tmp_path, monkeypatch):
    assert hits(tmp_path) == 0
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_max_isa=AVX2")  # XLA has read its flags, so only we see this
    assert [hits(tmp_path), hits(tmp_path)] == [0, 1]


def test_jaxs_own_compile_cache_does_not_spoil_ours(tmp_path):
    script = """
import jax, numpy as np
from jaxinfer.engine.stats import Stats
from jaxinfer.runtime.compile.programs import Programs
assert Programs(jax.make_mesh((1,), ("x",)), "", Stats()).run(("f",), lambda x: 2 * x + 1, np.int32(4)) == 9
"""
    theirs = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    ours = {"JAXINFER_CACHE_DIR": str(tmp_path / "ours")}
    for settings in (theirs | {"JAXINFER_CACHE_DIR": ""}, theirs | ours, ours):
        subprocess.run([sys.executable, "-c", script], env=os.environ | settings, check=True)
    assert all(any(folder.iterdir()) for folder in (tmp_path / "jax", tmp_path / "ours"))
