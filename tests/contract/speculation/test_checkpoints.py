import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from convert.conversion import convert
from jaxinfer.checkpoint import open_checkpoint
from jaxinfer.checkpoint.drafters import open_drafter
from jaxinfer.models.shapes import tensor_shapes
from jaxinfer.options.speculative import SpeculativeConfig
from tests.contract.speculation.heads import (
    DRAFT_VOCAB,
    HIDDEN,
    TAPS,
    as_speculators,
    eagle1,
    eagle3,
    save_head,
)
from tests.support.tiny import save_model

ROOT = Path(__file__).parents[3]


def opened(target, model, dummy=False, **keys):
    spec = SpeculativeConfig.parse({"model": model, "num_speculative_tokens": 2} | keys)
    return open_drafter(spec, open_checkpoint(target), dummy=dummy)


def assert_holds(drafter, weights):
    expected = {
        name.replace("midlayer", "layers.0"): value for name, value in weights.items() if name != "t2d"
    }
    tensors = drafter.tensors()
    assert set(tensors) == set(expected) == set(tensor_shapes(drafter.config))
    for name, value in expected.items():
        np.testing.assert_array_equal(tensors[name].astype(np.float32), value.float().numpy())


@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize(
    ("method", "head"),
    [
        ("eagle", eagle1()),
        ("eagle", eagle1(embedding=False, bias=False)),
        ("eagle3", eagle3(**TAPS, norm_before_fc=True)),
        ("eagle3", as_speculators(*eagle3(**TAPS, embedding=True, fc_norm=True))),
    ],
)
def test_each_layout_is_recognised_by_its_contents(tiny_model, tmp_path, method, head, pickled):
    drafter = opened(tiny_model, save_head(tmp_path / "medusa", *head, pickled=pickled))
    assert drafter.method == method
    assert drafter.config.decoder.rope.theta == 300
    assert_holds(drafter, head[1])


@pytest.mark.parametrize("head", [eagle1(), eagle3(**TAPS), as_speculators(*eagle3(**TAPS, fc_norm=True))])
def test_converting_keeps_the_config_and_every_weight(tiny_model, tmp_path, head):
    source = save_head(tmp_path / "source", *head, pickled=True)
    convert(source, tmp_path / "converted")
    converted = opened(tiny_model, tmp_path / "converted")
    assert converted.config == opened(tiny_model, source).config
    assert_holds(converted, head[1])
    with pytest.raises(ValueError, match="leave out --quantize"):
        convert(source, tmp_path / "quantised", quantize="int8")


def test_the_frozen_converted_head_still_opens():
    """Never regenerate this sample: it stands for users' checkpoints."""
    drafter = opened(ROOT / "tests/samples/format_1", ROOT / "tests/samples/eagle3_format_1")
    tensors, shapes = drafter.tensors(), tensor_shapes(drafter.config)
    assert (drafter.method, drafter.config.taps, len(tensors)) == ("eagle3", (0,), 14)
    assert tensors["d2t"].tolist() == [1, 2]
    for index, name in enumerate(sorted(shapes.keys() - {"d2t"})):
        expected = (np.arange(np.prod(shapes[name])).reshape(shapes[name]) - index) / 8
        np.testing.assert_array_equal(tensors[name].astype(np.float64), expected)


def test_a_whole_model_is_a_draft_model_whatever_its_name(tiny_model, tmp_path):
    drafter = opened(tiny_model, save_model(tmp_path / "eagle3", num_hidden_layers=1))
    assert (drafter.method, drafter.config.num_layers) == ("draft_model", 1)
    assert set(drafter.tensors()) == set(tensor_shapes(drafter.config))


def test_a_bias_that_the_config_does_not_mention_may_be_absent(tiny_model, tmp_path):
    config, weights = eagle1()
    del weights["fc.bias"]
    assert not opened(tiny_model, save_head(tmp_path, config, weights)).config.fc_bias


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "qwen3_moe"])
def test_a_llama_layer_may_carry_its_targets_model_type(tiny_model, tmp_path, family):
    """As SpecForge writes it."""
    config, weights = eagle3(**TAPS)
    borrowed = config | {"model_type": family, "layer_types": ["full_attention"] * 2}
    drafter = opened(tiny_model, save_head(tmp_path / "borrowed", borrowed, weights))
    assert drafter.config == opened(tiny_model, save_head(tmp_path / "plain", config, weights)).config
    assert_holds(drafter, weights)


def test_a_real_qwen_layer_stays_one(tiny_model, tmp_path):
    head = eagle3(**TAPS, model_type="qwen3", head_dim=32)
    assert opened(tiny_model, save_head(tmp_path, *head)).config.decoder.qk_norm


def test_nested_layer_ids_name_the_layers_that_states_leave(tmp_path):
    target, nested = ROOT / "scripts/shapes/llama-3.1-8b", {"eagle_aux_hidden_state_layer_ids": [1, 15, 28]}
    config = json.loads((ROOT / "scripts/shapes/eagle3-llama-3.1-8b/config.json").read_text())
    for settings, taps in [({}, (2, 16, 29)), (TAPS, (0, 1))]:
        folder = save_head(tmp_path, config | {"eagle_config": nested} | settings, {})
        assert opened(target, folder, dummy=True).config.taps == taps


def test_norm_before_residual_defaults_as_in_vllm(tiny_model, tmp_path):
    original = eagle3(**TAPS)
    stated, weights = as_speculators(*original)
    unstated = {key: value for key, value in stated.items() if key != "norm_before_residual"}
    for head, expected in [(original, False), ((stated, weights), False), ((unstated, weights), True)]:
        assert opened(tiny_model, save_head(tmp_path, *head)).config.norm_before_residual == expected


def test_a_head_with_the_whole_vocabulary_needs_no_offsets(tiny_model, tmp_path):
    offsets = opened(tiny_model, save_head(tmp_path, *eagle3(**TAPS, draft_vocab_size=301))).tensors()["d2t"]
    assert offsets.dtype == np.int32 and offsets.tolist() == [0] * 301


def test_only_a_speculators_config_supplies_the_number_of_drafts(tiny_model, tmp_path):
    folder = save_head(tmp_path / "a", *as_speculators(*eagle3(**TAPS)))
    assert opened(tiny_model, folder, num_speculative_tokens=None).num_speculative_tokens == 4
    assert opened(tiny_model, folder).num_speculative_tokens == 2
    with pytest.raises(ValueError, match="needs num_speculative_tokens"):
        opened(tiny_model, save_head(tmp_path / "b", *eagle3(**TAPS)), num_speculative_tokens=None)


def test_a_config_is_enough_for_dummy_weights():
    target = ROOT / "scripts/shapes/llama-3.1-8b"
    first = opened(target, ROOT / "scripts/shapes/eagle-llama-3.1-8b", dummy=True)
    third = opened(target, ROOT / "scripts/shapes/eagle3-llama-3.1-8b", dummy=True)
    assert (first.method, first.config.taps, first.config.draft_vocab_size) == ("eagle", (), 128256)
    assert (third.method, third.config.taps, third.config.draft_vocab_size) == ("eagle3", (2, 16, 29), 32000)
    assert opened(target, target, dummy=True).method == "draft_model"


def changed(head, weights=(), **settings):
    return head[0] | settings, {
        name: value for name, value in (head[1] | dict(weights)).items() if value is not None
    }


@pytest.mark.parametrize(
    ("head", "keys", "message"),
    [
        (eagle1(hidden_size=96), {}, "width 96.*hidden_size is 192"),
        (eagle3(**TAPS, target_hidden_size=64), {}, "width 64.*hidden_size is 192"),
        (eagle1(vocab_size=300), {}, "vocab_size of 300, and the target's 301"),
        (eagle3(), {}, r"entering layers \[2, 1, -1\].*has layers 0 to 1"),
        (eagle3(eagle_aux_hidden_state_layer_ids="01"), {}, "must be a list"),
        (eagle3(eagle_config=TAPS), {}, r"entering layers \[1, 2\].*has layers 0 to 1"),
        (eagle3(**TAPS, draft_vocab_size=302), {}, "draft_vocab_size .302. exceeds"),
        (eagle3(**TAPS, fc_norm=True, norm_before_fc=True), {}, "exclude each other"),
        (eagle3(**TAPS, norm_output="no"), {}, "norm_output must be true or false"),
        (eagle3(**TAPS, hidden_size=96, target_hidden_size=HIDDEN), {}, "missing .embed_tokens.weight"),
        (eagle1(num_hidden_layers=2), {}, "num_hidden_layers is 2"),
        (eagle1(model_type="granite"), {}, "granite.*a Llama layer"),
        (eagle1(quantization_config={"quant_method": "awq"}), {}, "quantization_config"),
        (eagle1(speculators_model_type="dflash"), {}, "'dflash' is not supported"),
        (changed(eagle1(), bias=False), {}, "unknown .fc.bias"),
        (changed(eagle1(bias=False), bias=True), {}, "missing .fc.bias"),
        (changed(eagle1(), intermediate_size=64), {}, "3 misshapen"),
        (changed(eagle3(**TAPS), {"norm.weight": None}), {}, "missing .norm.weight"),
        (changed(eagle3(**TAPS), {"d2t": torch.arange(DRAFT_VOCAB)}), {}, "token 151 to 302, outside"),
        (changed(eagle3(**TAPS), {"d2t": torch.full((DRAFT_VOCAB,), -1)}), {}, "token 0 to -1, outside"),
        (changed(eagle3(**TAPS), {"d2t": torch.zeros(DRAFT_VOCAB)}), {}, "d2t is float32"),
        (eagle3(**TAPS), {"method": "eagle"}, "Set method to 'eagle3'"),
        (eagle1(), {"method": "draft_model"}, "Set method to 'eagle'"),
        (eagle1(), {"quantization": "fp8"}, "quantization is 'fp8'"),
        ((eagle1()[0], {}), {}, "has no model.safetensors"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_by_name(tiny_model, tmp_path, head, keys, message):
    with pytest.raises(ValueError, match=message):
        opened(tiny_model, save_head(tmp_path, *head), **keys)


def test_a_draft_models_vocabulary_may_differ_only_in_padding(tiny_model, tmp_path):
    assert opened(tiny_model, save_model(tmp_path / "a", vocab_size=320)).config.vocab_size == 320
    with pytest.raises(ValueError, match=r"vocab_size of 320.*no tokenizers"):
        opened(tiny_model, save_model(tmp_path / "b", vocab_size=320, tokenizer=False))
    with pytest.raises(ValueError, match=r"vocab_size of 200.*more than padding"):
        opened(tiny_model, save_model(tmp_path / "c", vocab_size=200))


def test_a_draft_model_with_another_tokenizer_is_refused(tiny_model, tmp_path):
    file = shutil.copytree(tiny_model, tmp_path / "other") / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    file.write_text(json.dumps(tokenizer))
    with pytest.raises(ValueError, match="is 'b' in its tokenizer and 'a' in the target's"):
        opened(tiny_model, file.parent)
