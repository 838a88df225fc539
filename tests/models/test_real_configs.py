"""The values in the config.json files of popular models, read by us and by transformers."""

import math
from pathlib import Path

import pytest

from jaxinfer.checkpoint import open_checkpoint
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.shapes import tensor_shapes
from tests.models.test_config import assert_reads_as_transformers

SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"
SIZES += "num_attention_heads", "num_key_value_heads", "max_position_embeddings", "tie_word_embeddings"

LLAMA = {"model_type": "llama", "rms_norm_eps": 1e-5, "rope_theta": 5e5, "attention_bias": False}
LLAMA["rope_scaling"] = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
LLAMA["rope_scaling"]["original_max_position_embeddings"] = 8192
MISTRAL = {"model_type": "mistral", "rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None}
# Qwen2.5 states a window, and switches it off.
QWEN2 = {"model_type": "qwen2", "rms_norm_eps": 1e-6, "rope_theta": 1e6, "use_sliding_window": False}
QWEN2 |= {"sliding_window": 131072}
QWEN3 = QWEN2 | {"model_type": "qwen3", "head_dim": 128, "sliding_window": None, "rope_scaling": None}
WINDOWED = {"sliding_window": 4096, "rope_theta": 1e4}
GRANITE = {"model_type": "granite", "rms_norm_eps": 1e-5, "rope_theta": 1e7, "embedding_multiplier": 12.0}
GRANITE |= {"attention_multiplier": 0.0078125, "residual_multiplier": 0.22, "logits_scaling": 16.0}

# Each ends with its size in billions of parameters.
MODELS = {
    "llama-3.2-1b": (LLAMA | {"head_dim": 64}, (128256, 2048, 8192, 16, 32, 8, 131072, True), 1.2),
    "llama-3.2-3b": (LLAMA | {"head_dim": 128}, (128256, 3072, 8192, 28, 24, 8, 131072, True), 3.2),
    "mistral-7b": (MISTRAL | WINDOWED, (32000, 4096, 14336, 32, 32, 8, 32768, False), 7.2),
    "mistral-7b-v0.3": (MISTRAL, (32768, 4096, 14336, 32, 32, 8, 32768, False), 7.2),
    "mistral-nemo": (MISTRAL | {"head_dim": 128}, (131072, 5120, 14336, 40, 32, 8, 128000, False), 12.2),
    "qwen2.5-3b": (QWEN2 | {"sliding_window": 32768}, (151936, 2048, 11008, 36, 16, 2, 32768, True), 3.1),
    "qwen2.5-7b": (QWEN2, (152064, 3584, 18944, 28, 28, 4, 32768, False), 7.6),
    "qwen2.5-14b": (QWEN2 | {"rms_norm_eps": 1e-5}, (152064, 5120, 13824, 48, 40, 8, 131072, False), 14.8),
    "qwen2.5-32b": (QWEN2 | {"rms_norm_eps": 1e-5}, (152064, 5120, 27648, 64, 40, 8, 131072, False), 32.8),
    "qwen3-0.6b": (QWEN3, (151936, 1024, 3072, 28, 16, 8, 40960, True), 0.6),
    "qwen3-4b": (QWEN3, (151936, 2560, 9728, 36, 32, 8, 40960, True), 4.0),
    "qwen3-8b": (QWEN3, (151936, 4096, 12288, 36, 32, 8, 40960, False), 8.2),
    "qwen3-14b": (QWEN3, (151936, 5120, 17408, 40, 40, 8, 40960, False), 14.8),
    "qwen3-32b": (QWEN3, (151936, 5120, 25600, 64, 64, 8, 40960, False), 32.8),
    "granite-3.3-8b": (GRANITE, (49159, 4096, 12800, 40, 32, 8, 131072, True), 8.2),
}


def settings_of(name):
    family, sizes, _ = MODELS[name]
    return family | dict(zip(SIZES, sizes, strict=True))


@pytest.mark.parametrize("name", MODELS)
def test_reads_it_as_transformers_does(name):
    config = assert_reads_as_transformers(settings_of(name))
    assert round(sum(map(math.prod, tensor_shapes(config).values())) / 1e9, 1) == MODELS[name][-1]


@pytest.mark.parametrize(
    "name",
    ["llama-3.2-1b", "llama-3.2-3b", "mistral-7b", "qwen2.5-7b", "qwen2.5-14b", "qwen3-8b", "granite-3.3-8b"],
)
def test_the_shapes_for_dummy_runs_are_the_real_ones(name):
    folder = Path(__file__).parents[2] / "scripts" / "shapes" / name
    assert open_checkpoint(folder).config == ModelConfig.from_hf(settings_of(name))
