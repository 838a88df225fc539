"""Which backend a device gets, and the check of a card at its first start."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer.checkpoint import open_checkpoint
from jaxinfer.models.config import LayerConfig, ModelConfig
from jaxinfer.models.experts_config import ExpertsConfig
from jaxinfer.options.engine import EngineOptions
from jaxinfer.runtime import device as devices
from pallas_kernels.hopper import Hopper
from pallas_kernels.mosaic import Card, Mosaic
from pallas_kernels.portable import Portable

SHAPES = Path(__file__).parents[2] / "scripts" / "shapes"
LLAMA_8B = open_checkpoint(SHAPES / "llama-3.1-8b").config


def chosen(capability, dtype="bfloat16", config=LLAMA_8B, **options):
    sizes = {"core_count": 100, "shared_memory_per_block_optin": 101376}
    device = SimpleNamespace(platform="gpu", device_kind="card", compute_capability=capability, **sizes)
    return devices.choose_backend(EngineOptions(**options), config, jnp.dtype(dtype), device)


@pytest.fixture(autouse=True)
def new_jax(monkeypatch):
    monkeypatch.setattr(devices, "HAS_MMA", True)


def test_each_card_gets_its_fastest_backend_or_the_one_asked_for(caplog):
    assert chosen("9.0") == Hopper(100)
    for capability in [(8, 0), (8, 6), (8, 9), (10, 0), (10, 3), (12, 0)]:
        assert chosen("{}.{}".format(*capability)) == Mosaic(Card(capability, 100, 101376))
    assert chosen("9.0", backend="mosaic").name == "mosaic"
    assert chosen("9.0", backend="portable") == chosen("8.0", backend="portable") == Portable(False)
    assert not caplog.records


@pytest.mark.parametrize(
    ("capability", "changes", "has_mma", "cause"),
    [
        ("8.9", {}, False, "Python 3.12"),
        ("9.0", {"dtype": "float32"}, True, "bfloat16"),
        ("7.5", {}, True, "since the A100"),
        ("gfx942", {}, True, "since the A100"),
        ("8.0", {"config": replace(LLAMA_8B, head_dim=80)}, True, "head_dim"),
    ],
)
def test_falling_to_the_portable_backend_is_explained(
    monkeypatch, caplog, capability, changes, has_mma, cause
):
    monkeypatch.setattr(devices, "HAS_MMA", has_mma)
    assert chosen(capability, **changes) == Portable(False)
    (warning,) = caplog.messages
    assert "times slower" in warning and cause in warning
    with pytest.raises(ValueError, match=cause):
        chosen(capability, backend="mosaic", **changes)


@pytest.mark.parametrize(
    ("name", "size"), [("head_dim", 80), ("hidden_size", 64), ("intermediate_size", 1000)]
)
def test_a_shape_that_hopper_cannot_take_is_refused_by_name(name, size):
    with pytest.raises(ValueError, match=f"{name}.*not {size}.*backend='portable'"):
        chosen("9.0", config=replace(LLAMA_8B, **{name: size}))


@pytest.mark.parametrize(
    ("sizes", "named"),
    [((513, 8, 768), "8 of 513"), ((128, 17, 768), "17 of 128"), ((128, 8, 100), "expert's width.*not 100")],
)
def test_so_are_experts(sizes, named):
    with pytest.raises(ValueError, match=f"{named}.*backend='portable'"):
        chosen("9.0", config=replace(LLAMA_8B, layers=(LayerConfig(experts=ExpertsConfig(*sizes)),)))


def test_a_rope_or_a_group_that_the_kernels_cannot_take_is_refused():
    with pytest.raises(ValueError, match="multiple of 32 dimensions, not 80"):
        chosen("9.0", config=replace(LLAMA_8B, rope=replace(LLAMA_8B.rope, share=0.625)))
    with pytest.raises(ValueError, match="at most 16 query heads"):
        chosen("9.0", config=replace(LLAMA_8B, head_dim=512, num_kv_heads=1))
    rows_apart = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [1, 128]}}
    with pytest.raises(ValueError, match="multiple of 32 outputs, not 1"):
        chosen("9.0", config=open_checkpoint(SHAPES / "qwen3-8b", hf_overrides=rows_apart).config)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_heads": 3, "num_kv_heads": 3, "head_dim": 96}, "num_attention_heads times.*not 288"),
        ({"num_heads": 1, "num_kv_heads": 1, "head_dim": 64}, "num_attention_heads times.*not 64"),
        (
            {"num_kv_heads": 1, "head_dim": 96, "qk_norm_spans_heads": True},
            "num_key_value_heads times.*not 96",
        ),
    ],
)
def test_heads_whose_joint_width_suits_no_kernel_are_refused(changes, cause):
    with pytest.raises(ValueError, match=cause):
        chosen("9.0", config=replace(LLAMA_8B, **changes))


def test_wide_heads_on_hopper_name_the_jax_that_they_need(monkeypatch):
    wide = replace(LLAMA_8B, head_dim=256)
    assert chosen("9.0", config=wide) == Hopper(100)
    monkeypatch.setattr(devices, "HAS_MMA", False)
    assert chosen("9.0") == Hopper(100)
    with pytest.raises(ValueError, match=r"head_dim of 256 needs JAX 0\.11\.2"):
        chosen("9.0", config=wide)


@dataclass(frozen=True)
class OnTrial(Portable):
    error: float = 0.0  # of attention, for rows that decode
    everywhere: bool = False

    checks_card = True

    def attention(self, q, *args):
        out = super().attention(q, *args)
        return out * (1 + self.error) if self.everywhere or len(q) == 8 else out


@dataclass(frozen=True)
class SharesBadly(OnTrial):
    shared_block = 128

    def plan_sharing(self, *_):
        return SimpleNamespace(numbers=np.zeros(1, np.int32))

    def plan_attention(self, *args):
        return super().plan_attention(*args[:5]), args[5] is not None

    def attention(self, q, cache, table, plan, heads):
        return super().attention(q, cache, table, plan[0], heads) * (1.02 if plan[1] else 1)


class CannotLower(OnTrial):
    def attention(self, *_):
        raise NotImplementedError("no such instruction")


def check(config=LLAMA_8B, kind=OnTrial, page_size=64, adapters=False, **faults):
    device = jax.devices()[0]
    mesh = jax.sharding.Mesh(np.array([device]), "one")
    devices.check_card(kind(device.platform == "cpu", **faults), config, page_size, mesh, adapters)


def test_a_pass_is_remembered(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXINFER_CACHE_DIR", str(tmp_path))
    check()
    monkeypatch.setattr(devices, "faults", lambda *_: iter(["it ran again"]))
    check()
    for _ in range(2):  # but not for another backend, and nor is a failure
        with pytest.raises(ValueError, match="it ran again"):
            check(everywhere=True)
    for other in ({"config": replace(LLAMA_8B, head_dim=256)}, {"page_size": 16}):
        with pytest.raises(ValueError, match="it ran again"):
            check(**other)


def test_the_check_tries_the_kernels_that_the_model_runs(monkeypatch):
    monkeypatch.setenv("JAXINFER_CACHE_DIR", "")
    tried = []
    monkeypatch.setattr(devices, "faults", lambda *args: iter(tried.append(args[-1]) or []))
    for name in ("gemma-3-12b", "qwen3.5-9b"):
        check(open_checkpoint(SHAPES / name).config)
    gemma, hybrid = tried
    assert {(heads.group, heads.dim, heads.window) for heads in gemma.heads} == {
        (2, 256, 1024),
        (2, 256, None),
    }
    assert hybrid.delta and not gemma.delta
    blocks = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    check(
        ModelConfig.from_hf(json.loads((SHAPES / "qwen3-8b/config.json").read_text()) | blocks), adapters=True
    )
    assert tried[-1].block_fp8 and tried[-1].adapters and not (gemma.block_fp8 or gemma.adapters)


def test_hopper_is_not_tried(monkeypatch):
    monkeypatch.setenv("JAXINFER_CACHE_DIR", "")
    monkeypatch.setattr(devices, "faults", lambda *_: iter(["it ran"]))
    check(LLAMA_8B.quantized("int4"), kind=lambda _: Hopper(132), adapters=True)
    with pytest.raises(ValueError, match="it ran"):
        check(LLAMA_8B.quantized("int4"), adapters=True)


@pytest.mark.parametrize(
    ("flaw", "fault"),
    [
        ({"error": 0.02, "everywhere": True}, "attention with heads of 64 is off by"),
        ({"error": 0.02}, "attention with heads of 64 gives other bits"),
        ({"kind": SharesBadly}, "attention with heads of 64 gives other bits"),
        ({"kind": CannotLower}, "no such instruction"),
    ],
)
def test_a_card_that_fails_is_refused(flaw, fault):
    with pytest.raises(ValueError, match=f"{fault}.*backend='portable'"):
        check(replace(LLAMA_8B, head_dim=64, num_heads=8), **flaw)
