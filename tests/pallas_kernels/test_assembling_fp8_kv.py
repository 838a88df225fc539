"""As `test_assembling.py`, for an FP8 cache. The kernels that need no wgmma also run, in `emulation.py`."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import jax
import pytest
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import core, utils

from pallas_kernels.backend import Heads
from pallas_kernels.hopper import Hopper
from pallas_kernels.mosaic import Mosaic
from tests.pallas_kernels import test_assembling
from tests.pallas_kernels.cards import CARDS
from tests.pallas_kernels.emulation import emulating
from tests.pallas_kernels.fp8_kv_checks import SCALES, WAYS, check_attention, check_the_ring, check_the_store
from tests.pallas_kernels.test_assembling import TARGET, attention_case, hot_loops

pytestmark = test_assembling.pytestmark
exhaustive = pytest.mark.exhaustive

REAL = {
    128: Heads(32, 8, 128, fp8=True),
    64: Heads(64, 8, 64, window=128, fp8=True),
    96: Heads(32, 32, 96, fp8=True),
    256: Heads(16, 8, 256, window=1024, fp8=True),
    512: Heads(32, 4, 512, fp8=True),
}


def compile_for(name, dim):
    jax.devices()
    card = CARDS["H100" if name == "hopper" else name]
    target = TARGET.format(card, "ACCELERATED_FEATURES" if card.capability >= (9, 0) else "NONE")
    (device,) = topologies.get_topology_desc("", "cuda", target_config=target, topology="1x1x1").devices
    step, *args = attention_case(Hopper(card.sms) if name == "hopper" else Mosaic(card), REAL[dim])
    sharding = jax.sharding.make_single_device_sharding(device)
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    with (
        mock.patch.object(utils, "_infer_arch", return_value=card.capability),
        core.artificial_shared_memory_limit(card.shared_memory),
    ):
        jax.jit(step).lower(*args).compile({"xla_gpu_autotune_level": 0})


def emulate(name, dim):
    card, heads = replace(CARDS[name], sms=1), replace(REAL[dim], query=4, kv=2)
    page_size, backend = {64: 8, 128: 16, 256: 128}.get(dim, 32), Mosaic(card)
    with emulating(card):
        check_the_store(backend, heads, SCALES, wrap=lambda op: op)
        if name == "H100" and dim in (64, 128, 256):
            check_the_ring(dim, page_size)
        # The case that always runs only decodes, and has no second segment.
        length, ways = (150, ["apart"]) if (name, dim) == ("H100", 128) else (530, WAYS)
        check_attention(backend, heads, page_size, length, chunk=5, wrap=lambda op: op, ways=ways)


def in_a_new_process(function, name, dim, **settings):
    """Mosaic keeps to the first card for which it compiles."""
    command = [
        sys.executable,
        "-m",
        "tests.pallas_kernels.test_assembling_fp8_kv",
        function.__name__,
        name,
        str(dim),
    ]
    settings = os.environ | {"JAX_PLATFORMS": "cpu"} | settings
    return subprocess.check_output(command, env=settings, cwd=Path(__file__).parents[2], text=True)


def cases(cards, always):
    pairs = [(card, dim) for card in cards for dim in REAL]
    return [pytest.param(*pair, marks=[] if pair == always else exhaustive) for pair in pairs]


@pytest.mark.parametrize(("card", "dim"), cases([*CARDS, "hopper"], always=("hopper", 128)))
def test_kernels_compile_with_no_spill_in_a_hot_loop(card, dim):
    """Hopper's barriers retry from the kernel's end, which looks like a loop with an exit in it."""
    listing = in_a_new_process(compile_for, card, dim, MOSAIC_GPU_DUMP_SASS="1")
    loops = [
        loop for loop in hot_loops(listing.replace("HMUL2.BF16", "as hot as an MMA")) if "EXIT" not in loop
    ]
    with_producers = {64: 2, 128: 2, 256: 1}.get(dim, 0) if card == "hopper" else 0
    assert [len(re.findall(r"\b(LDL|STL)\b", loop)) for loop in loops] == [0] * (3 + with_producers)


@pytest.mark.parametrize(("card", "dim"), cases(["A100", "H100"], always=("H100", 128)))
def test_kernels_give_the_bits_of_a_bfloat16_cache(card, dim):
    in_a_new_process(emulate, card, dim)


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2], int(sys.argv[3]))
