"""4-bit and block FP8 models in the engine: against transformers, disturbed, and with other features."""

import jax
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from convert.conversion import convert
from jaxinfer.checkpoint import open_checkpoint
from tests.checkpoint.test_libraries import save_with_compressed_tensors
from tests.contract.hybrid.test_speculation import ALWAYS, PROMPTS, SAMPLING, add_head
from tests.contract.test_accuracy import check_float32, our_logprobs, their_logprobs
from tests.contract.test_families import assert_invariant, subject_of
from tests.contract.test_quantization import identity
from tests.support.helpers import FEW_BUCKETS, bits, generate, params, random_ids, small_llm
from tests.support.tiny import QWEN_3_5, QWEN_3_MOE, QWEN_3_NEXT, save_model
from tests.support.tiny_packed import AWQ, BLOCK_GROUP, BLOCKS, DESC_ACT, MIXED, save_mxfp4, save_packed

pytestmark = pytest.mark.gpu_quantization
exhaustive = pytest.mark.exhaustive

ONE_LAYER = {"num_hidden_layers": 1, "attention_bias": True, "mlp_bias": True}
EXPERTS = QWEN_3_MOE | {"num_hidden_layers": 1}
MODELS = {
    "mixed": (ONE_LAYER, MIXED),
    "awq experts": (EXPERTS, AWQ),
    "desc_act experts": (EXPERTS, DESC_ACT),
    "blocks experts": (EXPERTS, BLOCKS),
    "desc_act hybrid": (QWEN_3_NEXT, DESC_ACT),
    "mxfp4": None,
}
FOUR_BIT = [name for name in MODELS if name not in ("mixed", "blocks experts")]
PROMPT = random_ids(0, 200)


def models(names=MODELS, always=()):
    marked = [pytest.param(name, marks=() if name in always else exhaustive) for name in names]
    return pytest.mark.parametrize("name", marked)


def save(name, folder, seed=0):
    if name == "mxfp4":
        return list(map(str, save_mxfp4(folder, seed=seed)))
    shape, settings = MODELS[name]
    source = save_model(folder / "source", seed=seed, tokenizer=False, **shape)
    return list(map(str, save_packed(source, folder, settings)))


def load(model, **options):
    return small_llm(model, **FEW_BUCKETS | options)


@models(FOUR_BIT)
def test_float32_agrees_with_transformers_on_the_unpacked_weights(tmp_path, name):
    packed, twin = save(name, tmp_path)
    check_float32(load(packed, dtype="float32"), twin, PROMPT)


@exhaustive
@torch.no_grad()
def test_blocks_agree_with_compressed_tensors(tmp_path):
    """As for W8A8, a rounding may tip, so many short prompts are compared."""
    pytest.importorskip("compressed_tensors")
    from transformers import AutoModelForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "num_hidden_layers": 1}
    source = save_model(tmp_path / "source", tokenizer=False, **sizes)
    folder = save_with_compressed_tensors(source, tmp_path / "blocks", {"Linear": BLOCK_GROUP})
    prompts, theirs = (
        [random_ids(seed, 2) for seed in range(200)],
        AutoModelForCausalLM.from_pretrained(folder),
    )
    outputs = generate(load(folder, dtype="float32"), prompts, params(max_tokens=1, logprobs=20))
    tops = [output.outputs[0].logprobs[0] for output in outputs]
    ids, ours = torch.tensor([list(top) for top in tops]), [[p.logprob for p in top.values()] for top in tops]

    def share_that_agrees():
        expected = theirs(torch.tensor(prompts)).logits[:, -1].log_softmax(-1).gather(1, ids).numpy()
        return (abs(expected - ours).max(axis=1) < 1e-4).mean()

    print(f"{share_that_agrees():.0%} of short prompts agree")
    assert share_that_agrees() >= 0.4
    theirs.model.layers[0].mlp.down_proj.quantization_enabled = False
    assert share_that_agrees() < 0.02


@models(always=["mixed"])
def test_bfloat16_is_invariant_and_near_the_unpacked_weights(tmp_path, name):
    packed, twin = save(name, tmp_path)
    subject = subject_of(packed, thorough=False)
    tokens, ours = our_logprobs(subject.llm, PROMPT)
    expected = their_logprobs(twin, "float32", tokens)
    assert abs(ours - expected).mean() < (0.03 if name in FOUR_BIT else 0.1) * expected.std()
    assert_invariant(subject)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@models()
def test_tensor_ranks_change_no_bit(tmp_path, name):
    packed, _ = save(name, tmp_path)
    assert identity(load(packed, tensor_parallel_size=2)) == identity(load(packed))


ODD_PHI = {"model_type": "phi3", "pad_token_id": None, "num_hidden_layers": 1, "intermediate_size": 200}
ODD_PHI |= {"hidden_size": 80, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 40}
ODD_HYBRID = QWEN_3_NEXT | {"linear_key_head_dim": 24, "linear_value_head_dim": 40, "head_dim": 48}


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize(
    "shape", [ODD_PHI, pytest.param(ODD_HYBRID, marks=exhaustive)], ids=["phi", "hybrid"]
)
def test_fused_layers_and_tensor_ranks_cut_no_block_of_scales(tmp_path, shape):
    """No width here is a multiple of 32. The fingerprint has a checksum of every code and scale."""
    source = save_model(tmp_path / "source", tokenizer=False, **shape)
    packed, _ = save_packed(source, tmp_path, BLOCKS)
    one, two = (load(str(packed), tensor_parallel_size=ranks) for ranks in (1, 2))
    loaded = one.fingerprint
    assert two.fingerprint == loaded
    for llm in (one, two):
        llm.update_weights(load_file(f"{source}/model.safetensors"))
    assert one.fingerprint == two.fingerprint != loaded


@models(["mixed", "desc_act experts", "mxfp4"])
def test_updates_sleep_converting_and_dummy_weights(tmp_path, name):
    (first, _), (second, _) = (save(name, tmp_path / str(seed), seed) for seed in range(2))
    convert(second, tmp_path / "converted")
    llm, expected = load(first, load_format="dummy"), identity(load(tmp_path / "converted"))
    [output] = generate(llm, [PROMPT])
    assert output.outputs[0].finish_reason == "length" and np.isfinite(output.outputs[0].cumulative_logprob)
    stored = load_file(f"{second}/model.safetensors")
    for update in (second, stored, stored.items()):
        llm.update_weights(first)
        assert llm.fingerprint != expected[0]
        llm.update_weights(update)
        assert identity(llm) == expected
    llm.sleep(2)
    llm.wake_up()
    assert identity(llm) == expected


@models(["awq experts", "blocks experts"])
def test_some_experts_may_be_updated_alone(tmp_path, name):
    (first, _), (second, _) = (save(name, tmp_path / str(seed), seed) for seed in range(2))
    old, new = (load_file(f"{folder}/model.safetensors") for folder in (first, second))
    few = {name: x for name, x in new.items() if ".experts.4." in name}
    llm, whole = load(first), load(first)
    llm.update_weights(few, partial=True)
    assert llm.fingerprint != whole.fingerprint
    whole.update_weights(old | few)
    assert identity(llm) == identity(whole)


@pytest.mark.parametrize(
    "shape", [ONE_LAYER, pytest.param(EXPERTS, marks=exhaustive)], ids=["dense", "experts"]
)
def test_int4_on_loading_or_updating_equals_converting(tmp_path, shape):
    first, second = (
        save_model(tmp_path / str(seed), seed=seed, tokenizer=False, **shape) for seed in range(2)
    )
    convert(second, tmp_path / "converted", quantize="int4")
    expected, llm = identity(load(tmp_path / "converted")), load(second, quantization="int4")
    assert identity(llm) == expected
    floats = load_file(f"{second}/model.safetensors")
    for update in (second, tmp_path / "converted", floats):
        llm.update_weights(first)
        assert llm.fingerprint != expected[0]
        llm.update_weights(update)
        assert identity(llm) == expected

    name = "model.layers.0.self_attn.o_proj.weight"
    floats[name][3, 5] = torch.nan
    with pytest.raises(ValueError, match=f"{name} is not finite"):
        llm.update_weights(floats)
    assert identity(llm) == expected
    held = llm._instance.runner.weights.arrays
    assert 3.5 * sum(held[own].nbytes for own in held if own.startswith(name)) < floats[name].nbytes

    # A trainer's fake-quantised modules have both, and their scales do not suit our codes.
    floats[name][3, 5] = 0
    scale = 2 * open_checkpoint(tmp_path / "converted").tensors()[f"{name}_scale"]
    pairs = [(name, floats[name]), (f"{name}_scale", scale)]
    for update in (pairs, pairs[::-1]):
        with pytest.raises(ValueError, match=f"{name}_scale, or a float weight that makes it, came twice"):
            llm.update_weights(update, partial=True)


def test_floats_cannot_replace_calibrated_weights(tmp_path):
    packed, twin = save("mixed", tmp_path)
    llm = load(packed)
    for update in (twin, load_file(f"{twin}/model.safetensors")):
        with pytest.raises(ValueError, match="has zero points or reordered inputs"):
            llm.update_weights(update)


@exhaustive
def test_mxfp4_has_the_bits_of_its_expansion_which_the_policy_and_fp8_take(tmp_path):
    packed, twin = save("mxfp4", tmp_path)
    llm, expanded = load(packed, backend="portable"), load(packed, hf_overrides={"quantization_config": None})
    expected = identity(load(twin, backend="portable"))[1]
    assert identity(llm)[1] == expected
    llm.update_weights(twin)
    assert identity(llm)[1] == expected
    with pytest.raises(ValueError, match="does not work with quantization"):
        llm.policy()
    assert expanded.policy().weights().keys() == open_checkpoint(twin).tensors().keys()
    assert load(packed, quantization="fp8").fingerprint == load(twin, quantization="fp8").fingerprint


def assert_drafts_change_no_bit(model, /, **drafter):
    llm = load(model, speculative_config=drafter | ALWAYS)
    assert bits(generate(llm, PROMPTS, SAMPLING)) == bits(generate(load(model), PROMPTS, SAMPLING))
    assert 0 < llm.stats.accepted_tokens < llm.stats.drafted_tokens
    return llm


@exhaustive
def test_a_quantised_model_drafts_for_another(tmp_path):
    target, drafter = (
        save(name, tmp_path / name, seed)[0] for seed, name in enumerate(["awq experts", "mixed"])
    )
    assert_drafts_change_no_bit(target, model=drafter, quantization="compressed-tensors")


@exhaustive
@pytest.mark.parametrize("settings", [BLOCKS, DESC_ACT], ids=["blocks", "desc_act"])
def test_a_quantised_mtp_head_changes_no_bit(tmp_path, settings):
    source = save_model(tmp_path / "source", tokenizer=False, **QWEN_3_5)
    add_head(source, "qwen3.5", tmp_path / "donor")
    packed, _ = save_packed(source, tmp_path, settings)
    convert(packed, tmp_path / "converted")
    llm = assert_drafts_change_no_bit(tmp_path / "converted", method="mtp")
    runner = llm._instance.runner
    drafts, target = (
        {(name.partition("k_proj.")[2], x.shape, x.dtype) for name, x in arrays.items() if "k_proj." in name}
        for arrays in (runner.drafter.weights.arrays, runner.weights.arrays)
    )
    assert drafts == target  # with the scales, wherever this backend keeps them
    assert runner.drafter.weights.arrays["layers.0.self_attn.k_proj.weight"].dtype not in (
        "bfloat16",
        "float32",
    )
