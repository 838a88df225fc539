from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from tqdm import tqdm

from jaxinfer.engine.stats import Stats
from jaxinfer.runtime.compile.programs import Programs


@pytest.mark.skipif(jax.default_backend() != "cpu" or jax.device_count() < 2, reason="needs CPU devices")
def test_programs_never_queue_up_on_several_cpu_devices():
    """A long prompt reads nothing back, so its chunks would pile up until the collectives deadlock."""
    programs = Programs(Mesh(np.array(jax.devices()[:2]), ("axis",)), "test", Stats())

    def slow(x):
        return jax.lax.fori_loop(0, 200, lambda _, x: jnp.sin(x), x)

    x = programs.put(np.ones(20_000, np.float32))
    assert all(programs.run(("slow",), slow, x).is_ready() for _ in range(3))


def test_compiling_does_not_need_the_lock_that_an_interrupted_bar_left_held(monkeypatch):
    monkeypatch.setenv("JAXINFER_CACHE_DIR", "")
    programs = Programs(Mesh(np.array(jax.devices()[:1]), ("axis",)), "test", Stats())
    with ThreadPoolExecutor(1) as worker, tqdm.get_lock():
        assert worker.submit(programs.zeros, (3,)).result(timeout=60).shape == (3,)
