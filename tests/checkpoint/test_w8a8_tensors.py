import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from jaxinfer.checkpoint import open_checkpoint
from jaxinfer.models.shapes import tensor_shapes
from tests.support.tiny import save_model
from tests.support.tiny_w8a8 import MIXED, save_without_library

INT8 = "model.layers.0.self_attn.q_proj"  # per channel, dynamic
FP8 = "model.layers.0.self_attn.o_proj"
STATIC = "model.layers.2.mlp.down_proj"  # per tensor, asymmetric


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    source = save_model(tmp_path_factory.mktemp("source"), num_hidden_layers=3, tokenizer=False)
    return Path(save_without_library(source, tmp_path_factory.mktemp("mixed"), MIXED))


def edited(mixed, folder, change):
    weights = load_file(mixed / "model.safetensors")
    weights = {name: tensor for name, tensor in (weights | change(weights)).items() if tensor is not None}
    save_file(weights, folder / "model.safetensors")
    shutil.copy(mixed / "config.json", folder)
    return open_checkpoint(folder)


def assert_reads(checkpoint, expected):
    tensors = checkpoint.tensors()
    assert {name: tensor.shape for name, tensor in tensors.items()} == tensor_shapes(checkpoint.config)
    assert tensors.keys() == expected.keys()
    for name, tensor in expected.items():
        assert f"torch.{tensors[name].dtype.name}" == str(tensor.dtype)
        np.testing.assert_array_equal(tensors[name].astype(np.float32), tensor.float(), err_msg=name)


def test_reads_each_tensor_in_its_stored_dtype(mixed):
    assert_reads(open_checkpoint(mixed), load_file(mixed / "model.safetensors"))


def test_accepts_other_writers_scale_shapes_and_idle_zero_points(mixed, tmp_path):
    def change(weights):
        squeezed = {name: x.squeeze() for name, x in weights.items() if name.endswith(("_scale", "_point"))}
        return squeezed | {
            f"{INT8}.weight_zero_point": torch.zeros(384, 1, dtype=torch.int8),
            f"{FP8}.input_zero_point": torch.zeros(1, dtype=torch.float8_e4m3fn),
        }

    assert_reads(edited(mixed, tmp_path, change), load_file(mixed / "model.safetensors"))


@pytest.mark.parametrize(
    ("name", "spoil", "fault"),
    [
        (f"{INT8}.weight", lambda x: x.bfloat16(), "not int8"),
        (f"{FP8}.weight", lambda x: x.to(torch.float8_e5m2), "not float8_e4m3fn"),
        ("lm_head.weight", lambda x: x.char(), "not bfloat16"),
        (f"{INT8}.weight_scale", lambda x: None, "missing"),
        (f"{INT8}.weight_scale", lambda x: x[:1].clone(), "misshapen"),
        (f"{INT8}.weight_scale", lambda x: x.repeat(1, 2), "misshapen"),
        (f"{INT8}.weight_scale", lambda x: x.index_fill(0, torch.tensor(5), -1), "negative"),
        (f"{FP8}.weight_scale", lambda x: x * torch.nan, "non-finite"),
        (f"{STATIC}.weight_scale", lambda x: x * torch.inf, "non-finite"),
        (f"{STATIC}.input_scale", lambda x: x * 0, "input scale of zero"),
        (f"{STATIC}.input_zero_point", lambda x: x.float(), "not int8"),
        (f"{INT8}.weight_zero_point", lambda x: torch.ones(384, 1).char(), "not zero"),
        (f"{INT8}.input_scale", lambda x: torch.ones(1), "unknown"),
        ("model.layers.0.self_attn.k_scale", lambda x: torch.ones(1), "unknown"),
    ],
)
def test_names_a_faulty_tensor(mixed, tmp_path, name, spoil, fault):
    checkpoint = edited(mixed, tmp_path, lambda weights: {name: spoil(weights.get(name))})
    with pytest.raises(ValueError, match=f"{fault}.*{name}"):
        checkpoint.tensors()
