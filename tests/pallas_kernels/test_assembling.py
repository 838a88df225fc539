"""The mosaic kernels compile for every card, within its shared memory and with no spill in a hot loop.

It takes no GPU, but JAX's CUDA plugin, ptxas and nvdisasm. `.ci/run` shows how to get them.
"""

import ctypes
import importlib.util
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import core, utils

from pallas_kernels.backend import Heads, Projection
from pallas_kernels.mosaic import HAS_MMA, Mosaic
from pallas_kernels.quantize import Quantizer
from pallas_kernels.spans import Spans
from tests.pallas_kernels.cards import CARDS
from tests.pallas_kernels.harness import attention_step, shaped

pytestmark = pytest.mark.skipif(
    not (HAS_MMA and importlib.util.find_spec("jax_cuda13_plugin")), reason="needs JAX 0.11.2 with CUDA"
)
ints = partial(shaped, dtype=jnp.int32)

TARGET = """
platform_name: "CUDA" device_description_str: "absent"
gpu_device_info {{
  cuda_compute_capability {{ major: {0.capability[0]} minor: {0.capability[1]} feature_extension: {1} }}
  core_count: {0.sms} shared_memory_per_block: 49152 shared_memory_per_block_optin: {0.shared_memory}
  shared_memory_per_core: {0.shared_memory} registers_per_core_limit: 65536 registers_per_block_limit: 65536
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 1536 fpus_per_core: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535 clock_rate_ghz: 1.5
  memory_bandwidth: 1000000000000 l2_cache_size: 4194304 device_memory_size: 24000000000
}}"""


def hot_loops(listing):
    """From a disassembly, the text of each innermost loop that uses the tensor cores."""
    for label in re.finditer(r"^(\.L_x_\d+):", listing, re.MULTILINE):
        body = listing[label.end() :].split("//-----")[0]
        if (jump := re.search(rf"BRA[^\n]*\({re.escape(label[1])}\)", body)) is not None:
            body = body[: jump.end()]
            if "MMA" in body and not any(hot_loops(body)):
                yield body


@pytest.fixture(params=CARDS)
def backend(request):
    return Mosaic(CARDS[request.param])


@pytest.fixture
def assemble(backend, monkeypatch, capfd):
    """Compiles a function, which must have this many hot loops."""
    card = backend.card
    monkeypatch.setattr(utils, "_infer_arch", lambda: card.capability)
    monkeypatch.setenv("MOSAIC_GPU_DUMP_SASS", "1")
    jax.devices()
    target = TARGET.format(card, "ACCELERATED_FEATURES" if card.capability >= (9, 0) else "NONE")
    topology = topologies.get_topology_desc("", "cuda", target_config=target, topology="1x1x1")
    sharding = jax.sharding.SingleDeviceSharding(topology.devices[0])

    def assemble(function, *args, loops):
        args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
        with core.artificial_shared_memory_limit(card.shared_memory):
            jax.jit(function).lower(*args).compile({"xla_gpu_autotune_level": 0})
        ctypes.CDLL(None).fflush(None)
        spills = [len(re.findall(r"\b(LDL|STL)\b", loop)) for loop in hot_loops(capfd.readouterr().out)]
        assert spills == [0] * loops

    return assemble


@pytest.mark.parametrize(
    ("rows", "dtype"), [(8, "bfloat16"), (8192, "bfloat16"), (1024, "int8"), (256, "float8_e4m3fn")]
)
def test_an_mlp(backend, assemble, rows, dtype):
    quantizer = None if dtype == "bfloat16" else Quantizer(jnp.dtype(dtype))

    def weight(width, depth):
        return Projection(
            shaped(width, depth, dtype=dtype), scale=quantizer and shaped(width, dtype="float32")
        )

    def mlp(x, gains, gate, up, down, live):
        inner = backend.swiglu(backend.rms_norm(x, gains, 1e-5, live, quantizer), gate, up, live, x.dtype)
        return backend.add_linear(
            x, backend.quantize(inner, quantizer, live) if quantizer else inner, down, live
        )

    weights = weight(14336, 4096), weight(14336, 4096), weight(4096, 14336)
    assemble(mlp, shaped(rows, 4096), shaped(4096), *weights, ints(), loops=2)


@pytest.mark.parametrize(
    "heads",
    [Heads(32, 8, 128), pytest.param(Heads(28, 4, 128, window=4096), marks=pytest.mark.exhaustive)],
    ids=str,
)
def test_attention_with_chunks_decodes_and_shared_keys(backend, assemble, heads):
    qkv, rope = shaped(64, (heads.query + 2 * heads.kv) * heads.dim), shaped(64, heads.dim)
    paged = ints(64), backend.cache_type(64, 64, heads, "bfloat16"), ints(32, 128)
    shared = backend.plan_sharing([], np.zeros(0, int), 32, heads, 8192).numbers
    step = attention_step(backend, heads, 8192, decode_only=False)
    assemble(step, qkv, rope, *paged, Spans(*[ints(32)] * 4, ints()), shared, loops=3)
