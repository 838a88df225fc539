"""W8A8 models in the engine: against compressed-tensors, against disturbances, and from each source."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from convert.conversion import convert
from jaxinfer.checkpoint import open_checkpoint
from tests.contract.test_accuracy import our_logprobs, their_logprobs
from tests.contract.test_families import FAMILIES, assert_invariant, subject_of
from tests.support.helpers import FEW_BUCKETS, bits, generate, params, random_ids, small_llm
from tests.support.tiny import save_model
from tests.support.tiny_w8a8 import MIXED, SCHEMES, Scheme, save_with_library, save_without_library, scheme_id

pytestmark = pytest.mark.gpu_quantization

PROMPTS = [random_ids(0, 40)]
BIASES = FAMILIES["llama with biases"]
EVERY_SCHEME = pytest.param(
    BIASES | {"num_hidden_layers": 3}, MIXED | {"lm_head": Scheme("fp8")}, [], id="mixed"
)
ONE_SCHEME = [
    pytest.param(
        BIASES | {"num_hidden_layers": 1}, {"Linear": s}, [], id=scheme_id(s), marks=pytest.mark.exhaustive
    )
    for s in SCHEMES
]
IGNORING = pytest.param(
    FAMILIES["qwen3 with everything"] | {"num_hidden_layers": 2, "layer_types": None, "max_window_layers": 1},
    {"Linear": Scheme("fp8"), "re:.*down_proj": Scheme("int8")},
    ["lm_head", r"re:model\.layers\.0\.mlp", "model.layers.1.self_attn.o_proj"],
    id="qwen3, ignoring some",
    marks=pytest.mark.exhaustive,
)
FUSED = pytest.param(
    FAMILIES["granite 4"]
    | {"num_hidden_layers": 1, "layer_types": ["attention"], "tie_word_embeddings": False},
    {"Linear": Scheme("int8"), "re:.*output_linear": Scheme("fp8", per_channel=False, static=True)},
    ["lm_head"],
    id="granite 4",
    marks=pytest.mark.exhaustive,
)
# One engine that always runs, with every scheme and with biases, q/k norms and windows.
EVERYTHING = pytest.param(FAMILIES["qwen3 with everything"], MIXED, ["lm_head"], id="qwen3, mixed")


@pytest.mark.parametrize(("shape", "plan", "ignore"), [EVERY_SCHEME, IGNORING, FUSED, *ONE_SCHEME])
@torch.no_grad()
def test_agrees_with_compressed_tensors(tmp_path, shape, plan, ignore):
    """docs/quantization.md explains the two bounds."""
    pytest.importorskip("compressed_tensors")
    source = save_model(tmp_path / "source", tokenizer=False, **shape)
    folder = save_with_library(source, tmp_path / "w8a8", plan, ignore)
    llm, theirs = (
        small_llm(folder, dtype="float32", **FEW_BUCKETS),
        AutoModelForCausalLM.from_pretrained(folder),
    )

    prompts = [random_ids(seed, 2) for seed in range(200)]
    tops = [x.outputs[0].logprobs[0] for x in generate(llm, prompts, params(max_tokens=1, logprobs=20))]
    ids, ours = torch.tensor([list(top) for top in tops]), [[p.logprob for p in top.values()] for top in tops]

    def share_that_agrees():
        expected = theirs(torch.tensor(prompts)).logits[:, -1].log_softmax(-1).gather(1, ids).numpy()
        return (abs(expected - ours).max(axis=1) < 1e-4).mean()

    share = share_that_agrees()
    tokens, long = our_logprobs(llm, random_ids(0, 600))
    expected = their_logprobs(folder, "float32", tokens)
    error, effect = (abs(x - expected).mean() for x in (long, their_logprobs(source, "float32", tokens)))
    print(f"{share:.0%} of short prompts agree; a long one is off by {error:.2g}, its source by {effect:.2g}")
    assert share >= 0.4
    assert error < effect

    # The first bound notices one layer with unquantised activations, or with scales that are 1% off.
    for module in theirs.modules():
        if hasattr(module, "weight_scale"):
            module.quantization_enabled = False
            assert share_that_agrees() < 0.02
            module.quantization_enabled, weight = True, module.weight.data
            module.weight.data = weight * 1.01
            assert share_that_agrees() < 0.02
            module.weight.data = weight


@pytest.mark.parametrize(("shape", "plan", "ignore"), [EVERYTHING, IGNORING, *ONE_SCHEME])
def test_bfloat16_is_invariant_and_near_its_source(tmp_path, shape, plan, ignore):
    source = save_model(tmp_path / "source", tokenizer=False, **shape)
    subject = subject_of(save_without_library(source, tmp_path / "w8a8", plan, ignore), thorough=False)
    tokens, ours = our_logprobs(subject.llm, random_ids(0, 600))
    expected = their_logprobs(source, "float32", tokens)
    print(f"mean error {abs(ours - expected).mean():.2g}, in logprobs of deviation {expected.std():.2g}")
    assert abs(ours - expected).mean() < 0.15 * expected.std()
    assert_invariant(subject)


@pytest.mark.exhaustive
def test_every_scheme_is_invariant_in_every_bucket(tmp_path):
    shape, plan, ignore = EVERY_SCHEME.values
    source = save_model(tmp_path / "source", tokenizer=False, **shape)
    assert_invariant(subject_of(save_without_library(source, tmp_path / "w8a8", plan, ignore), thorough=True))


def identity(llm):
    return llm.fingerprint, bits(generate(llm, PROMPTS))


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("int8", torch.bfloat16),
        pytest.param("fp8", torch.bfloat16, marks=pytest.mark.exhaustive),
        pytest.param("int8", torch.float16, marks=pytest.mark.exhaustive),
        pytest.param("fp8", torch.float32, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_quantising_on_load_or_on_update_equals_converting(tiny_model, tmp_path, kind, dtype):
    source, converted = save_model(tmp_path / "source", seed=1, dtype=dtype), tmp_path / "converted"
    convert(source, converted, quantize=kind)
    expected = identity(small_llm(converted, dtype="bfloat16", **FEW_BUCKETS))
    assert identity(small_llm(source, dtype="bfloat16", quantization=kind, **FEW_BUCKETS)) == expected

    llm = small_llm(tiny_model, quantization=kind, **FEW_BUCKETS)
    before = identity(llm)
    assert before[0] != expected[0] and before[1] != expected[1]
    floats, quantised = (
        load_file(Path(source, "model.safetensors")),
        dict(open_checkpoint(converted).tensors()),
    )
    for update in (source, converted, floats, quantised):
        llm.update_weights(update)
        assert identity(llm) == expected
        llm.update_weights(tiny_model)
    llm.sleep(2)
    llm.wake_up()
    assert identity(llm) == before


def test_weights_stay_in_8_bits(tiny_model):
    def weight_bytes(**options):
        llm = small_llm(tiny_model, backend="portable", **options)  # Hopper's pads rows this short
        return sum(x.nbytes for x in llm._instance.runner.weights.arrays.values())

    linear = sum(x.size for name, x in open_checkpoint(tiny_model).tensors().items() if "_proj" in name)
    for kind in ("int8", "fp8"):
        assert weight_bytes() - weight_bytes(quantization=kind, load_format="dummy") > 0.95 * linear


@pytest.fixture(scope="module")
def calibrated(tiny_model, tmp_path_factory):
    plan = {"Linear": Scheme("fp8", per_channel=False, static=True)}
    return Path(save_without_library(tiny_model, tmp_path_factory.mktemp("calibrated"), plan))


def test_layers_with_one_input_share_the_largest_static_scale(calibrated):
    llm, weights = small_llm(calibrated), load_file(calibrated / "model.safetensors")
    before, name = llm.fingerprint, "model.layers.1.self_attn.q_proj.input_scale"
    llm.update_weights(weights | {name: weights[name] / 2})
    assert llm.fingerprint == before
    llm.update_weights(weights | {name: weights[name] * 2})
    assert llm.fingerprint != before


def test_the_option_may_only_name_what_a_quantised_checkpoint_is(tiny_model, calibrated):
    same = {
        small_llm(calibrated, quantization=kind).fingerprint for kind in (None, "fp8", "compressed-tensors")
    }
    assert len(same) == 1
    for model, kind, stored in (calibrated, "int8", "fp8"), (tiny_model, "compressed-tensors", "unquantised"):
        with pytest.raises(ValueError, match=f"quantization='{kind}'.*which is {stored}"):
            small_llm(model, quantization=kind)


def test_an_update_in_another_scheme_is_refused(llm, tiny_model, calibrated):
    static, dynamic = small_llm(calibrated), small_llm(tiny_model, quantization="fp8")
    floats, quantised = (dict(open_checkpoint(folder).tensors()) for folder in (tiny_model, calibrated))
    name = "model.layers.0.mlp.up_proj.weight_scale"
    for engine, update, message in [
        (static, tiny_model, "static or per-tensor"),
        (static, floats, "static or per-tensor"),
        (static, quantised | {name: np.array([np.nan])}, f"non-finite.*{name}"),
        (dynamic, calibrated, "not quantised in the way"),
        (dynamic, quantised, "unknown .*input_scale"),
        (dynamic, {name: quantised[name] for name in floats}, "missing .*weight_scale"),
        (llm, calibrated, "not quantised in the way"),
        (llm, quantised, "unknown .*weight_scale"),
    ]:
        before = engine.fingerprint
        with pytest.raises(ValueError, match=message):
            engine.update_weights(update)
        assert engine.fingerprint == before


def test_static_scales_may_be_streamed_but_a_shared_one_comes_whole(calibrated):
    llm, tensors = small_llm(calibrated), dict(open_checkpoint(calibrated).tensors())
    before, name = llm.fingerprint, "model.layers.0.self_attn.q_proj.input_scale"
    with pytest.raises(ValueError, match="share an input_scale"):
        llm.update_weights([(name, tensors[name])], partial=True)
    llm.update_weights((tensors | {name: 100 * tensors[name]}).items())
    assert llm.fingerprint not in ("", before)
    llm.update_weights(tensors.items())
    assert llm.fingerprint == before
