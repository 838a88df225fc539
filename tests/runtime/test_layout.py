"""Start-up decisions, for devices and models that the test machine need not have."""

import json
import logging
from pathlib import Path
from types import SimpleNamespace

import jax.numpy as jnp
import pytest

from jaxinfer.checkpoint import open_checkpoint
from jaxinfer.models.config import ModelConfig
from jaxinfer.options.engine import EngineOptions
from jaxinfer.runtime import device as devices
from jaxinfer.runtime import device_memory
from jaxinfer.runtime.layout import plan_layout
from pallas_kernels.hopper import Hopper
from pallas_kernels.mosaic import Card, Mosaic
from pallas_kernels.portable import Portable

SHAPES = Path(__file__).parents[2] / "scripts" / "shapes"
LLAMA_8B = open_checkpoint(SHAPES / "llama-3.1-8b").config
BFLOAT16, GB = jnp.dtype("bfloat16"), 10**9
TOKEN_BYTES = 128 * 1024
H100 = SimpleNamespace(platform="gpu")
CPU = SimpleNamespace(platform="cpu", device_kind="cpu")


def layout(memory, on_cpu=False, **options):
    backend = Portable(True) if on_cpu else Hopper(132)
    return plan_layout(EngineOptions.parse(options), LLAMA_8B, BFLOAT16, backend, on_cpu, memory)


def pool_bytes(layout):
    return layout.limits.pages * layout.limits.page_size * TOKEN_BYTES


def test_a_gpu_pool_takes_what_the_weights_leave():
    assert 57 * GB < pool_bytes(layout(78 * GB)) < 61 * GB
    assert layout(78 * GB) == layout(78 * GB + 10**7)  # so the compile cache still hits


def test_a_cpu_pool_stays_within_4_gb(caplog):
    assert pool_bytes(layout(500 * GB, on_cpu=True, max_model_len=2048)) == 2**30
    assert not caplog.records
    longest = layout(500 * GB, on_cpu=True)
    assert 3.9 * GB < pool_bytes(longest) == longest.max_length * TOKEN_BYTES <= 4 * GB
    assert f"max_model_len is {longest.max_length}" in caplog.text


def test_what_does_not_fit_is_refused_with_its_cure():
    with pytest.raises(ValueError, match=r"16\.1 GB for bfloat16 weights.*Raise gpu_memory_utilization"):
        layout(16 * GB)
    with pytest.raises(ValueError, match=r"too few for one request.*lower max_model_len"):
        layout(24 * GB, max_model_len=131072)


@pytest.mark.parametrize(
    ("stored", "sizes"),
    [
        (
            {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128] * 2},
            (32.1, 31.2),
        ),
        ({"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}, (16.9, 17.1)),
    ],
)
def test_weights_count_as_the_backend_holds_them(stored, sizes):
    shape = json.loads((SHAPES / "qwen3-30b-a3b" / "config.json").read_bytes())
    config = ModelConfig.from_hf(shape | {"quantization_config": stored})
    for backend, size in zip((Portable(False), Hopper(132)), sizes, strict=True):
        with pytest.raises(ValueError, match=f"needs {size} GB for quantised weights"):
            plan_layout(EngineOptions.parse({}), config, BFLOAT16, backend, False, GB)


@pytest.mark.parametrize(("in_use", "expected"), [(0, 40), (30, 30)])
def test_the_share_is_of_the_card_and_capped_by_what_jax_has_free(monkeypatch, in_use, expected):
    monkeypatch.setattr(device_memory, "_cuda_memory", lambda _: 80 * GB)
    card = SimpleNamespace(
        platform="gpu",
        client=SimpleNamespace(platform_version="cuda 13000"),
        memory_stats=lambda: {"bytes_limit": 60 * GB, "bytes_in_use": in_use * GB},
    )
    assert (
        device_memory.usable_bytes(SimpleNamespace(local_devices=[card], is_multi_process=False), 0.5)
        == expected * GB
    )


@pytest.mark.parametrize(
    ("stored", "device", "dtype"),
    [("float32", CPU, "float32"), ("float32", H100, "bfloat16"), ("float16", CPU, "bfloat16")],
)
def test_the_automatic_dtype(caplog, stored, device, dtype):
    with caplog.at_level(logging.WARNING):
        assert devices.choose_dtype(EngineOptions(), stored, device) == jnp.dtype(dtype)
    assert ("rounded to bfloat16" in caplog.text) == (stored == "float16")


@pytest.mark.parametrize("card_bytes", [23034 * 2**20, 24564 * 2**20], ids=["L4", "RTX 4090"])
def test_an_8b_model_starts_on_a_24_gb_card_with_the_defaults(card_bytes):
    options, backend = EngineOptions(), Mosaic(Card((8, 9), 58, 101376))
    memory = int(card_bytes * options.gpu_memory_utilization)
    planned = plan_layout(options, LLAMA_8B, BFLOAT16, backend, False, memory)
    assert planned.max_length > 24000 and planned.limits.seats == 256
