import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from jaxinfer.models.config import ModelConfig
from jaxinfer.models.rope import rope_table

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
PLAIN = ModelConfig.from_hf(LlamaConfig().to_dict())


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 4.0},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 512,
        },
        YARN,
        YARN | {"attention_factor": 0.8, "beta_fast": 16, "beta_slow": 2, "truncate": False},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
        YARN | {"factor": None, "original_max_position_embeddings": 64},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_matches_transformers(rope):
    config = LlamaConfig(rope_parameters=rope | {"rope_theta": 500000.0})
    cos, sin = LlamaRotaryEmbedding(config)(torch.zeros(1), torch.arange(1000)[None])
    expected = torch.cat([cos[0, :, :64], sin[0, :, :64]], dim=1)
    ours = ModelConfig.from_hf(config.to_dict())
    table = rope_table(ours.rope, ours.head_dim, 1000, np.float32)
    # transformers' angles are float32, whose spacing near 1000 is 6e-5.
    np.testing.assert_allclose(table, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("length", [1, 255, 257])
def test_a_row_does_not_depend_on_the_length(length):
    longer = rope_table(PLAIN.rope, PLAIN.head_dim, 600, np.float64)
    assert rope_table(PLAIN.rope, PLAIN.head_dim, length, np.float64).tobytes() == longer[:length].tobytes()


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_rounds_as_numpy_does(dtype):
    expected = rope_table(PLAIN.rope, PLAIN.head_dim, 2048, np.float64).astype(dtype)
    assert rope_table(PLAIN.rope, PLAIN.head_dim, 2048, dtype).tobytes() == expected.tobytes()


def test_bfloat16_is_rounded_once():
    exact = rope_table(PLAIN.rope, PLAIN.head_dim, 8192, np.float64)
    table = rope_table(PLAIN.rope, PLAIN.head_dim, 8192, bfloat16)
    assert table.dtype == bfloat16
    error = np.abs(table.astype(np.float64) - exact)
    error_of_two_roundings = np.abs(exact.astype(np.float32).astype(bfloat16).astype(np.float64) - exact)
    assert (error <= error_of_two_roundings).all()
    assert (error < error_of_two_roundings).any()
