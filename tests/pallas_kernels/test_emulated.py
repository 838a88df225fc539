"""Adapters, block FP8 and the delta net, on the mosaic kernels' own PTX, which `ptx_machine.py` runs."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from pallas_kernels.mosaic import Mosaic
from pallas_kernels.mosaic.problem import BLOCK_FP8
from tests.pallas_kernels import test_assembling
from tests.pallas_kernels.cards import CARDS
from tests.pallas_kernels.delta_harness import check_waiting
from tests.pallas_kernels.emulation import emulating
from tests.pallas_kernels.test_adapters import check_adapters
from tests.pallas_kernels.test_block_fp8 import check_dense, check_experts, check_quantising

pytestmark = test_assembling.pytestmark
CHECKS = {
    "both": partial(check_adapters, op="linear", dtype=BLOCK_FP8, rows=8, others=[]),
    "slots": partial(check_adapters, op="linear", dtype="bfloat16", rows=64, others=[(8, 5, 7, 48)]),
    "tall": partial(check_adapters, op="swiglu", dtype="int8", rows=8, others=[(512, 200, 5, 32)]),
    "adding": partial(check_adapters, op="add_linear", dtype="float8_e4m3fn", rows=16, others=[]),
    "quantising": partial(check_quantising, width=1216),
    "blocks": partial(check_dense, gated=True, rows=64, others=[(8, 5)]),
    "experts": partial(check_experts, rows=16, others=[]),
    "delta": check_waiting,
}


@pytest.mark.parametrize(
    ("card", "check"),
    [
        pytest.param(card, check, marks=[] if (card, check) == ("L4", "both") else pytest.mark.exhaustive)
        for card in ("A100", "L4")
        for check in CHECKS
    ],
)
def test_emulated_kernels_pass(card, check):
    """In a new process, since Mosaic keeps to the first card for which it compiles."""
    command = [sys.executable, "-m", "tests.pallas_kernels.test_emulated", card, check]
    subprocess.run(
        command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, cwd=Path(__file__).parents[2], check=True
    )


if __name__ == "__main__":
    with emulating(CARDS[sys.argv[1]]):
        for name in sys.argv[2:]:
            CHECKS[name](Mosaic(CARDS[sys.argv[1]]), run=lambda function: function)
