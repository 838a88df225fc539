"""Qwen3.5's and Qwen3-Next's configs and files, and the room that their states take. Nothing is compiled."""

import json
import math
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from jaxinfer.checkpoint import open_checkpoint
from jaxinfer.checkpoint.stored_tensor import StoredTensor
from jaxinfer.checkpoint.tensors import select_tensors, under_llama_names
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.delta_net import delta_heads
from jaxinfer.models.overrides import overridden
from jaxinfer.models.quantization import Scheme
from jaxinfer.models.shapes import tensor_shapes
from jaxinfer.options.engine import EngineOptions
from jaxinfer.runtime.footprint import slot_bytes, token_bytes, weight_bytes
from jaxinfer.runtime.kernel_shapes import check_kernel_shapes
from jaxinfer.runtime.layout import plan_layout
from pallas_kernels.hopper import Hopper
from tests.support.tiny import QWEN_3_5, QWEN_3_5_MOE, SHAPE, save_model
from tests.support.tiny_w8a8 import settings_for

SHAPES, BFLOAT16 = Path(__file__).parents[2] / "scripts" / "shapes", jnp.dtype("bfloat16")
H100, RTX_4090, L4 = (mebibytes * 2**20 for mebibytes in (81079, 24564, 23034))


def shape(name):
    return json.loads((SHAPES / name / "config.json").read_text())


@pytest.mark.parametrize(
    ("settings", "billions"),
    [(shape("qwen3.5-9b"), 9.0), (shape("qwen3.5-35b-a3b"), 34.7), ({"model_type": "qwen3_next"}, 79.7)],
    ids=["9B", "35B-A3B", "Next-80B"],
)
def test_reads_it_as_transformers_does(settings, billions):
    ours, theirs = ModelConfig.from_hf(settings), AutoConfig.for_model(**json.loads(json.dumps(settings)))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(theirs)
    stored = {name: StoredTensor(tuple(x.shape), "float32", None) for name, x in model.named_parameters()}
    assert tensor_shapes(ours) == {name: x.shape for name, x in under_llama_names(ours, stored).items()}
    assert round(sum(map(math.prod, tensor_shapes(ours).values())) / 1e9, 1) == billions
    assert ModelConfig.from_hf(theirs.to_dict()) == ours and ours.rotations[0].width == 64
    check_kernel_shapes(ours)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layer_types": ["linear_attention"] * 2}, "at least one full_attention"),
        ({"layer_types": ["sliding_attention", "full_attention"]}, "layer_types must be one of"),
        ({"linear_num_value_heads": 3}, r"linear_num_value_heads \(3\) must be a multiple"),
        ({"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim must be an integer of at least 2"),
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type 'sigmoid'"),
        ({"linear_key_head_dim": 64}, "The GPU kernels need a linear_key_head_dim"),
    ],
)
def test_refuses_by_name(change, message):
    with pytest.raises(ValueError, match=message):
        check_kernel_shapes(ModelConfig.from_hf(SHAPE | QWEN_3_5 | change))


@pytest.mark.parametrize("family", [QWEN_3_5, QWEN_3_5_MOE], ids=["dense", "moe"])
def test_a_multimodal_checkpoint_is_its_text_model(tmp_path, family):
    text = AutoModelForCausalLM.from_pretrained(
        model := save_model(tmp_path / "text", tokenizer=False, **family)
    )
    text.config.rope_parameters |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 192}
    name = family["model_type"].removesuffix("_text")
    config = AutoConfig.for_model(name, text_config=text.config.to_dict(), vision_config=vision)
    whole = AutoModelForImageTextToText.from_config(config).to(torch.bfloat16)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head = text.lm_head
    whole.save_pretrained(tmp_path / "whole")
    assert any("visual" in name for name in load_file(tmp_path / "whole" / "model.safetensors"))
    expected, found = open_checkpoint(model), open_checkpoint(tmp_path / "whole")
    assert found.config == expected.config
    tensors = found.tensors()
    assert all(np.array_equal(x, tensors[name]) for name, x in expected.tensors().items())


def test_a_quantization_config_may_leave_the_delta_nets_out():
    quantization = settings_for(
        {"Linear": Scheme("fp8")}, ["lm_head", "re:.*linear_attn.*", "re:.*mlp.gate$"]
    )
    settings = {"model_type": "qwen3_5_moe", "text_config": SHAPE | QWEN_3_5_MOE}
    layers = ModelConfig.from_hf(settings | {"quantization_config": quantization}).layers
    assert [(layer.qkv, layer.down) for layer in layers] == [(None, Scheme("fp8")), (Scheme("fp8"),) * 2]


@pytest.mark.parametrize(
    ("family", "module"),
    [
        (QWEN_3_5, "linear_attn.in_proj_a"),
        (QWEN_3_5_MOE, "mlp.shared_expert_gate"),
        (QWEN_3_5 | {"model_type": "qwen3_next"}, "linear_attn.in_proj_ba"),
    ],
)
def test_a_quantised_gate_is_refused_with_its_cure(family, module):
    stored = {f"model.layers.0.{module}.weight_scale": StoredTensor((8, 1), "float32", None)}
    with pytest.raises(ValueError, match=rf"has quantised model.layers.0.{module}, .*quantization='fp8'"):
        select_tensors(ModelConfig.from_hf(SHAPE | family), stored, "the checkpoint")


def test_published_settings_and_flags_are_taken():
    rope = {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}
    rope |= {"rope_type": "default", "rope_theta": 10_000_000}
    text = {"output_gate_type": "swish", "mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1}
    text |= {"attn_output_gate": True, "mlp_only_layers": [], "rope_parameters": rope}
    settings = {"model_type": "qwen3_5", "text_config": shape("qwen3.5-9b") | text}
    assert ModelConfig.from_hf(settings) == ModelConfig.from_hf(shape("qwen3.5-9b"))
    yarn = rope | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 262144}
    longer = ModelConfig.from_hf(overridden(settings, {"text_config": {"rope_parameters": yarn}}))
    assert (longer.max_length, longer.rotations[0].width) == (4 * 262144, 64)

    flags = {"language_model_only": True, "limit_mm_per_prompt": {"image": 0}, "mamba_cache_mode": "align"}
    assert EngineOptions.parse(flags | {"mamba_ssm_cache_dtype": "float32"}) == EngineOptions.parse({})
    with pytest.raises(ValueError, match="mamba_ssm_cache_dtype"):
        EngineOptions.parse({"mamba_ssm_cache_dtype": "float16"})


def layout_on(card, config, **options):
    options = EngineOptions.parse(options)
    memory = int(card * options.gpu_memory_utilization)
    return plan_layout(options, config, BFLOAT16, Hopper(132), False, memory), memory


@pytest.mark.parametrize(
    ("name", "card", "quantization", "seats", "length"),
    [
        ("qwen3.5-9b", H100, None, 256, 262144),
        ("qwen3.5-35b-a3b", H100, None, 16, 65536),
        ("qwen3.5-35b-a3b", H100, "fp8", 128, 262144),
        ("qwen3.5-9b", RTX_4090, None, 8, 16384),
        ("qwen3.5-9b", L4, None, 1, 4000),
        ("qwen3.5-9b", L4, "int8", 32, 65536),
    ],
)
def test_the_default_sizes_fit_the_card(name, card, quantization, seats, length):
    config = ModelConfig.from_hf(shape(name))
    config = config.quantized(quantization) if quantization else config
    layout, memory = layout_on(card, config)
    limits, pool = layout.limits, Hopper(132).delta_state_type(1, delta_heads(config), BFLOAT16)
    assert slot_bytes(config, BFLOAT16) == config.num_layers * 3 // 4 * sum(
        x.size * x.dtype.itemsize for x in pool[:2]
    )
    assert 8 * pool.waiting.size <= pool.matrices.size
    held = (limits.seats + limits.snapshots) * slot_bytes(config, BFLOAT16) + limits.pages * 64 * token_bytes(
        config, BFLOAT16
    )
    assert weight_bytes(config, BFLOAT16) + held < memory - 2 * 10**9
    assert limits.seats == seats and layout.max_length >= length


def test_too_many_seats_are_refused_with_their_cure():
    with pytest.raises(ValueError, match=r"max_num_seqs=256 does not fit.*0\.058 GB.*lower max_num_seqs"):
        layout_on(RTX_4090, ModelConfig.from_hf(shape("qwen3.5-9b")), max_num_seqs=256)
