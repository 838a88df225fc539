"""As `test_assembling.py`, for the matmuls with 4-bit weights."""

import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import pytest
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import core, utils

from pallas_kernels.adapters import Adapters
from pallas_kernels.four_bit import Coding
from pallas_kernels.hopper import EXPANDS_FROM, Hopper
from pallas_kernels.mosaic import Mosaic
from pallas_kernels.routing import Routing
from tests.pallas_kernels import test_assembling
from tests.pallas_kernels.cards import CARDS
from tests.pallas_kernels.four_bit_harness import packed_type
from tests.pallas_kernels.harness import expert_layer, shaped
from tests.pallas_kernels.test_assembling import TARGET, hot_loops, ints

pytestmark = test_assembling.pytestmark


def mlp_case(backend, rows, zeros, adapts):
    def mlp(x, wide, down, adapters, slots, live):
        plan = adapters and backend.plan_adapters(slots, 4, live)
        deltas = adapters and backend.narrow(x, [adapters] * 2, plan, live)
        return backend.add_linear(x, backend.swiglu(x, wide, wide, live, x.dtype, deltas=deltas), down, live)

    shapes = (4096, 14336), (14336, 4096)
    weights = (packed_type(backend, Coding("int4", 128, depth, zeros), width) for depth, width in shapes)
    adapters = Adapters(shaped(4, 16, 4096), shaped(4, 14336, 16), shaped(4, dtype="float32"))
    return mlp, shaped(rows, 4096), *weights, adapters if adapts else None, ints(rows), ints()


def experts_case(backend, rows, kind):
    """gpt-oss's experts, or Qwen3's."""
    routing, hidden, width, group = {
        "mxfp4": (Routing(32, 4), 2880, 2880, 32),
        "int4": (Routing(128, 8), 2048, 768, 128),
    }[kind]
    weights = [
        packed_type(backend, Coding(kind, group, depth, kind == "int4"), routing.experts, outputs)
        for depth, outputs in [(hidden, width), (hidden, width), (width, hidden)]
    ]
    logits = shaped(rows, routing.experts, dtype="float32")
    return expert_layer(backend, routing), shaped(rows, hidden), logits, weights, ints()


SETS = {
    "main": ([(8, False, False)], [(8192, "int4")]),
    "more": ([(16, True, True), (192, True, False), (8192, True, True)], [(8, "mxfp4"), (8192, "mxfp4")]),
}


def compile_for(name, mlps, experts):
    jax.devices()
    card = CARDS["H100" if name == "hopper" else name]
    target = TARGET.format(card, "ACCELERATED_FEATURES" if card.capability >= (9, 0) else "NONE")
    (device,) = topologies.get_topology_desc("", "cuda", target_config=target, topology="1x1x1").devices
    backend = Hopper(card.sms) if name == "hopper" else Mosaic(card)
    sharding = jax.sharding.make_single_device_sharding(device)
    cases = [mlp_case(backend, *mlp) for mlp in mlps] + [experts_case(backend, *each) for each in experts]
    with (
        mock.patch.object(utils, "_infer_arch", return_value=card.capability),
        core.artificial_shared_memory_limit(card.shared_memory),
    ):
        for function, *args in cases:
            args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
            jax.jit(function).lower(*args).compile({"xla_gpu_autotune_level": 0})


@pytest.mark.parametrize(
    ("card", "kernels"),
    [
        pytest.param(card, kernels, marks=[] if (card, kernels) == ("L4", "main") else pytest.mark.exhaustive)
        for card in [*CARDS, "hopper"]
        for kernels in SETS
        if kernels == "main" or card in ("A100", "L4", "hopper")
    ],
)
def test_kernels_compile_with_no_spill_in_a_loop_that_expands(card, kernels):
    settings = os.environ | {"JAX_PLATFORMS": "cpu", "MOSAIC_GPU_DUMP_SASS": "1"}
    command = [sys.executable, "-m", "tests.pallas_kernels.test_assembling_four_bit", card, kernels]
    listing = subprocess.check_output(command, env=settings, cwd=Path(__file__).parents[2], text=True)
    loops = [loop for loop in hot_loops(listing) if "LDGSTS" in loop and "BF16_V2" in loop]
    mlps, experts = SETS[kernels]
    in_registers = [mlp for mlp in mlps if card != "hopper" or mlp[0] < EXPANDS_FROM] + experts
    assert [len(re.findall(r"\b(LDL|STL)\b", loop)) for loop in loops] == [0] * 2 * len(in_registers)


if __name__ == "__main__":
    compile_for(sys.argv[1], *SETS[sys.argv[2]])
