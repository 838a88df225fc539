import copy
import dataclasses

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from jaxinfer.models.config import ModelConfig

MINIMAL = {
    "model_type": "llama",
    "vocab_size": 50,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"num_key_value_heads": None, "head_dim": None, "rope_scaling": None},
        {"num_key_value_heads": 2, "head_dim": 32, "tie_word_embeddings": True, "rms_norm_eps": 1e-5},
        {"rope_theta": 500000, "rope_scaling": {"type": "linear", "factor": 2}},
        {"rope_theta": 5.0, "rope_parameters": {"rope_type": "default", "rope_theta": 7.0}},
        {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_parameters": {"rope_theta": 7.0}},
        {"rope_scaling": LLAMA3},
        {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 512}},
    ],
)
def test_reads_a_config_as_transformers_does(changes):
    ours = ModelConfig.from_hf(MINIMAL | changes)
    theirs = LlamaConfig.from_dict(copy.deepcopy(MINIMAL | changes))
    with torch.device("meta"):
        model = LlamaForCausalLM(theirs)
    assert ours.tensor_shapes() == {name: tuple(weight.shape) for name, weight in model.named_parameters()}
    assert (ours.head_dim, ours.rms_norm_eps) == (theirs.head_dim, theirs.rms_norm_eps)
    assert ours.rope.kind == theirs.rope_parameters["rope_type"]
    assert ours.rope.theta == theirs.rope_parameters["rope_theta"]
    # The new spelling with all defaults written out. Comparing text tells 8 from 8.0, as a fingerprint does.
    respelled = ModelConfig.from_hf(theirs.to_dict())
    assert repr(dataclasses.asdict(respelled)) == repr(dataclasses.asdict(ours))
    assert hash(respelled) == hash(ours)


@pytest.mark.parametrize(
    ("scaling", "limit"), [(None, 1000), ({"type": "linear", "factor": 2.5}, 2500), (LLAMA3, 1000)]
)
def test_only_linear_scaling_extends_the_length_limit(scaling, limit):
    config = ModelConfig.from_hf(MINIMAL | {"max_position_embeddings": 1000, "rope_scaling": scaling})
    assert config.max_length == limit


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "gpt2.*GPT2LMHeadModel.*Llama"),
        ({"model_type": None}, "model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"attention_bias": "yes"}, "attention_bias"),
        ({"mlp_bias": 1}, "mlp_bias"),
        ({"hidden_act": "gelu"}, "gelu.*silu"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic.*llama3"),
        ({"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ({"rope_scaling": "linear"}, "rope_scaling"),
        ({"rope_scaling": LLAMA3 | {"high_freq_factor": 1}}, "high_freq_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "rope_parameters"),
        ({"rope_theta": float("nan")}, "rope_theta"),
        ({"rms_norm_eps": "1e-5"}, "rms_norm_eps"),
        ({"vocab_size": None}, "vocab_size is missing"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_hidden_layers": True}, "num_hidden_layers"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"hidden_size": 50}, "hidden_size"),
        ({"head_dim": 7}, "head_dim"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
    ],
)
def test_refuses_by_name(changes, named):
    with pytest.raises(ValueError, match=named):
        ModelConfig.from_hf(MINIMAL | changes)
