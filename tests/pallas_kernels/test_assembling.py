"""The mosaic kernels compile for every card, within its shared memory and with no spill in a hot loop.

It takes no GPU, but JAX's CUDA plugin, ptxas and nvdisasm. `.ci/run` shows how to get them.
"""

import importlib.util
import itertools
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import core, utils

from pallas_kernels.backend import HeadNorm, Heads, Projected, Projection
from pallas_kernels.hopper import Hopper
from pallas_kernels.mosaic import HAS_MMA, Mosaic
from pallas_kernels.mosaic.problem import BLOCK_FP8
from pallas_kernels.routing import Routing
from pallas_kernels.spans import Spans
from tests.pallas_kernels.cards import CARDS
from tests.pallas_kernels.delta_harness import delta_case
from tests.pallas_kernels.harness import (
    adapter_types,
    attention_step,
    expert_layer,
    expert_types,
    packed_type,
    quantizer_for,
    shaped,
)

pytestmark = pytest.mark.skipif(
    not (HAS_MMA and importlib.util.find_spec("jax_cuda13_plugin")), reason="needs JAX 0.11.2 with CUDA"
)
ints = partial(shaped, dtype=jnp.int32)
TOKEN_FMAS = 92  # of one thread, in the delta net's recurrence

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
    """From a disassembly, the text of each innermost loop that uses the tensor cores or is a delta net's."""
    for label in re.finditer(r"^(\.L_x_\d+):", listing, re.MULTILINE):
        body = listing[label.end() :].split(".target")[0]
        if (jump := re.search(rf"BRA[^\n]*\({re.escape(label[1])}\)", body)) is not None:
            body = body[: jump.end()]
            if "EXIT" in body:  # the slow way of a wait, which lies after the kernel's end
                continue
            if ("MMA" in body or body.count("FFMA") >= TOKEN_FMAS) and not any(hot_loops(body)):
                yield body


def mlp_case(backend, rows, dtype, rank=0):
    quantizer = quantizer_for(dtype)

    def mlp(x, gains, wide, down, adapters, slots, live):
        def deltas(x, layers):
            return backend.narrow(x, layers, backend.plan_adapters(slots, 4, live), live) if rank else None

        normed = backend.rms_norm(x, gains, 1e-5, live, quantizer)
        inner = backend.swiglu(normed, wide, wide, live, x.dtype, deltas=deltas(x, adapters[:1] * 2))
        operand = backend.quantize(inner, quantizer, live) if quantizer else inner
        return backend.add_linear(x, operand, down, live, deltas=deltas(inner, adapters[1:]))

    shapes = (14336, 4096), (4096, 14336)
    weights = (packed_type(backend, dtype, *shape) for shape in shapes)
    adapters = [adapter_types(*shape, 4, rank) for shape in shapes]
    return mlp, shaped(rows, 4096), shaped(4096), *weights, adapters, ints(rows), ints()


def experts_case(backend, rows, dtype):
    routing, quantizer = Routing(128, 8), quantizer_for(dtype)
    return expert_layer(backend, routing, quantizer), *expert_types(backend, rows, routing, 2048, 768, dtype)


def attention_case(backend, heads):
    """With chunks, decodes and shared keys."""
    qkv, rope = shaped(64, (heads.query + 2 * heads.kv) * heads.dim), shaped(64, heads.dim)
    paged = ints(64), backend.cache_type(64, 64, heads, "bfloat16"), ints(32, 128)
    shared = backend.plan_sharing([], np.zeros(0, int), 32, heads, 8192).numbers
    sinks = shaped(heads.query) if heads.dim == 64 else None
    step = attention_step(backend, heads, 8192, decode_only=False)
    return step, qkv, rope, *paged, Spans(*[ints(32)] * 4, ints()), shared, sinks


def families_case(backend):
    """What Llama lacks: head norms, a partial RoPE, GELU, which has a hot loop, and a norm that is added."""
    heads = Heads(2, 1, 256)

    def layer(x, gains, rope, slots, cache, weight, live):
        norm, projection = HeadNorm(gains[: heads.dim], 1e-6, 1.0), Projection(weight)
        qkv = Projected(x.reshape(len(x), -1, heads.dim), rope, norm, norm, HeadNorm(None, 1e-6))
        inner = backend.swiglu(x, projection, projection, live, x.dtype, "gelu")
        added = backend.add_norm(x, inner, gains, 1e-6, live, 1.0, gains[:1])
        return added, backend.rotate_and_store(qkv, slots, cache, heads)

    paged = ints(8), backend.cache_type(4, 8, heads, "bfloat16")
    return layer, shaped(8, 1024), shaped(1024), shaped(8, 64), *paged, shaped(1024, 1024), ints()


# The rows and type of each MLP and each layer of experts, which have two hot loops, and the heads of each
# attention, which has three.
# Last come a delta net's rows. It has one hot loop in decode, and two in prefill.
SETS = {
    "main": (
        [(8, "bfloat16"), (8192, "bfloat16"), (1024, "int8"), (256, "float8_e4m3fn")],
        [(8, "bfloat16")],
        [Heads(32, 8, 128), Heads(32, 4, 512)],
        8192,
    ),
    "more": (
        [(64, "bfloat16"), (192, "bfloat16"), (8, "int8"), (8192, "float8_e4m3fn")],
        [(8192, "bfloat16"), (256, "int8"), (1024, "float8_e4m3fn")],
        [Heads(28, 4, 128, window=4096), Heads(32, 2, 64), Heads(32, 32, 96), Heads(16, 8, 256, window=1024)],
        8,
    ),
}


# The rows, type and adapters' rank of each MLP, and the rows and type of each layer of experts.
WITH_ADAPTERS_OR_BLOCKS = {
    "widest": ([(8192, BLOCK_FP8, 16)], []),
    "int8": ([(1024, "int8", 16)], []),
    "others": (
        [(8, "bfloat16", 16), (192, "bfloat16", 64), (8, BLOCK_FP8), (8192, BLOCK_FP8)],
        [(8, BLOCK_FP8), (8192, BLOCK_FP8)],
    ),
}


def cases_of(backend, kernels):
    mlps, experts, *others = (SETS | WITH_ADAPTERS_OR_BLOCKS)[kernels]
    cases = [mlp_case(backend, *mlp) for mlp in mlps] + [experts_case(backend, *each) for each in experts]
    if others:
        attentions, delta_rows = others
        cases += [attention_case(backend, heads) for heads in attentions]
        cases += [families_case(backend), delta_case(backend, delta_rows)]
    return cases


def compile_for(name, kernels):
    """`name` is a card's, for the mosaic backend, or "hopper"."""
    jax.devices()
    card = CARDS["H100" if name == "hopper" else name]
    target = TARGET.format(card, "ACCELERATED_FEATURES" if card.capability >= (9, 0) else "NONE")
    topology = topologies.get_topology_desc("", "cuda", target_config=target, topology="1x1x1")
    sharding = jax.sharding.make_single_device_sharding(topology.devices[0])
    with (
        mock.patch.object(utils, "_infer_arch", return_value=card.capability),
        core.artificial_shared_memory_limit(card.shared_memory - 1),  # a kernel has a byte of its own
    ):
        for function, *args in cases_of(Hopper(card.sms) if name == "hopper" else Mosaic(card), kernels):
            args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
            jax.jit(function).lower(*args).compile({"xla_gpu_autotune_level": 0})


def listing_of(name, kernels):
    """From a new process, since Mosaic keeps to the first card for which it compiles."""
    settings = os.environ | {"JAX_PLATFORMS": "cpu", "MOSAIC_GPU_DUMP_SASS": "1"}
    command = [sys.executable, "-m", "tests.pallas_kernels.test_assembling", name, kernels]
    return subprocess.check_output(command, env=settings, cwd=Path(__file__).parents[2], text=True)


def spills_in(loops):
    return [len(re.findall(r"\b(LDL|STL)\b", loop)) for loop in loops]


@pytest.mark.parametrize("kernels", ["main", pytest.param("more", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(
    "card",
    [pytest.param(x, marks=() if x in ("A100", "L4", "RTX 5090") else pytest.mark.exhaustive) for x in CARDS],
)
def test_kernels_compile_with_no_spill_in_a_hot_loop(card, kernels):
    listing = listing_of(card, kernels)
    assert set(re.findall(r"\bsm_(\d+)", listing)) == {"{}{}".format(*CARDS[card].capability)}
    mlps, experts, attentions, delta_rows = SETS[kernels]
    loops = 2 * len(mlps + experts) + 3 * len(attentions) + 2 + (delta_rows > 8)
    assert spills_in(hot_loops(listing)) == [0] * loops


@pytest.mark.parametrize(
    ("card", "kernels"),
    [
        pytest.param(*case, marks=[] if case == ("hopper", "widest") else pytest.mark.exhaustive)
        for case in itertools.product([*CARDS, "hopper"], WITH_ADAPTERS_OR_BLOCKS)
    ],
)
def test_adapters_and_block_scales_leave_no_spill_in_a_hot_loop(card, kernels, request):
    """A matmul with adapters has a second such loop, and its `narrow` has one unless that is unrolled."""
    if kernels == "int8" and card in ("B200", "RTX 5090"):
        reason = "Blackwell spills a few sums in the loop over adapters, as docs/gpus.md says"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    spills, (mlps, experts) = (
        spills_in(hot_loops(listing_of(card, kernels))),
        WITH_ADAPTERS_OR_BLOCKS[kernels],
    )
    assert len(spills) >= 2 * len(mlps + experts) + 2 * sum(len(mlp) == 3 for mlp in mlps) and not any(spills)


if __name__ == "__main__":
    compile_for(*sys.argv[1:])
