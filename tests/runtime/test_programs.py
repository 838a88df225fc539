import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

from jaxinfer.engine.stats import Stats
from jaxinfer.runtime.programs import Programs


@pytest.mark.skipif(jax.default_backend() != "cpu" or jax.device_count() < 2, reason="needs CPU devices")
def test_programs_never_queue_up_on_several_cpu_devices():
    """A long prompt reads nothing back, so its chunks would pile up until the collectives deadlock."""
    programs = Programs(Mesh(np.array(jax.devices()[:2]), ("axis",)), "test", Stats())

    def slow(x):
        return jax.lax.fori_loop(0, 200, lambda _, x: jnp.sin(x), x)

    x = programs.put(np.ones(20_000, np.float32))
    assert all(programs.run(("slow",), slow, x).is_ready() for _ in range(3))
