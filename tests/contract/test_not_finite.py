"""Weights that are not finite are refused, and a request whose values overflow ends with an error."""

import asyncio
import dataclasses
import math
import shutil

import jax
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from jaxinfer import AsyncLLM
from tests.contract.speculation.heads import TAPS, eagle3, save_head
from tests.contract.speculation.sizes import SIZES as SPECULATION_SIZES
from tests.support.helpers import FEW_BUCKETS, bits, chosen_logprobs, generate, params, random_ids, small_llm
from tests.support.tiny import SHAPE, save_model

POISON, EMBEDDING, V = 300, "model.embed_tokens.weight", "model.layers.0.self_attn.v_proj.weight"
PROMPT = random_ids(0, 40)
POISONED = [*PROMPT[:20], POISON, *PROMPT[21:]]
CLEAN = {"logit_bias": {POISON: -math.inf}}
# It draws the poison at some point, and fails at the next.
DOOMED = {"temperature": 1, "seed": 1, "allowed_token_ids": [5, 6, 7, 8, POISON], "max_tokens": 100}
DOOMED |= {"min_tokens": 20, "logit_bias": {POISON: -2}}


def changed(model, folder, change):
    file = shutil.copytree(model, folder, dirs_exist_ok=True) / "model.safetensors"
    weights = load_file(file)
    change(weights)
    save_file(weights, file)
    return folder


def set_logit(monkeypatch, decoder, token, value):
    logits = decoder.logits

    def altered(*args):
        values, targets = logits(*args)
        only_compiling = isinstance(values, jax.ShapeDtypeStruct)
        return values if only_compiling else values.at[:, token].set(value), targets

    monkeypatch.setattr(decoder, "logits", altered)


@pytest.fixture(scope="module")
def fragile_model(tiny_model, tmp_path_factory):
    """Its weights are finite, but one element of V overflows for one token."""

    def change(weights):
        weights[EMBEDDING][:, 0] = torch.arange(SHAPE["vocab_size"]) == POISON
        weights[V][0, 0] = 3e38

    return changed(tiny_model, tmp_path_factory.mktemp("fragile"), change)


@pytest.fixture(scope="module")
def fragile(fragile_model):
    return small_llm(fragile_model)


@pytest.mark.parametrize(
    ("name", "value", "options"),
    [(V, math.nan, {}), ("model.norm.weight", math.inf, {}), (V, math.nan, {"quantization": "int8"})],
)
def test_loading_refuses_a_tensor_by_name(tiny_model, tmp_path, name, value, options):
    folder = changed(tiny_model, tmp_path, lambda weights: weights[name].view(-1)[-1:].fill_(value))
    with pytest.raises(ValueError, match=f"{name} is not finite"):
        small_llm(folder, **options)


def test_a_tied_embedding_is_refused_for_its_nan_and_not_for_its_copy(tmp_path):
    def change(weights):
        weights[EMBEDDING][3, 3] = math.nan
        weights["lm_head.weight"] = weights[EMBEDDING].clone()

    folder = changed(save_model(tmp_path / "tied", tie_word_embeddings=True), tmp_path / "broken", change)
    with pytest.raises(ValueError, match=f"{EMBEDDING} is not finite"):
        small_llm(folder)


def test_a_drafters_weights_are_checked_too(tiny_model, tmp_path):
    config, weights = eagle3(**TAPS)
    weights["fc.weight"][0, 0] = math.nan
    spec = {"model": save_head(tmp_path, config, weights), "num_speculative_tokens": 3}
    with pytest.raises(ValueError, match=r"drafter.*fc\.weight is not finite"):
        small_llm(tiny_model, speculative_config=spec)


def test_a_request_ends_at_its_fault_and_harms_no_other(fragile, caplog):
    alone = generate(fragile, [PROMPT], params(**CLEAN, max_tokens=100))
    assert (alone[0].outputs[0].finish_reason, caplog.text) == ("length", "")
    fragile.reset_prefix_cache()
    sampling = [params(**CLEAN, max_tokens=100), params(**DOOMED), params()]
    beside, doomed, poisoned = generate(fragile, [PROMPT, PROMPT, POISONED], sampling)
    assert bits([beside]) == bits(alone)
    (ended,), (stillborn,) = doomed.outputs, poisoned.outputs
    assert (ended.finish_reason, ended.token_ids.index(POISON)) == ("error", len(ended.token_ids) - 1)
    assert np.isfinite(chosen_logprobs(ended)).all()
    assert (stillborn.finish_reason, stillborn.token_ids, stillborn.text) == ("error", [], "")
    assert "NaN or infinite" in caplog.text


def test_int8_does_not_round_the_fault_away(fragile_model):
    llm = small_llm(fragile_model, quantization="int8", **FEW_BUCKETS)
    outputs = generate(llm, [POISONED, PROMPT], params(**CLEAN, max_tokens=1))
    assert [output.outputs[0].finish_reason for output in outputs] == ["error", "length"]


def test_it_ends_alike_when_cached_imported_or_preempted(fragile):
    prompts, sampling, instance = [POISONED, PROMPT], [params(), params(**DOOMED)], fragile._instance
    fragile.reset_prefix_cache()
    cold = bits(generate(fragile, prompts, sampling))
    for imported in (False, True):
        if imported:
            bundle = fragile.export_kv(POISONED)
            fragile.reset_prefix_cache()
            fragile.import_kv(bundle)
        warm = generate(fragile, prompts, sampling)
        assert (warm[0].num_cached_tokens, bits(warm)) == (32, cold)  # so the poison was never run

    preemptions, limits = fragile.stats.preemptions, instance.description.layout.limits
    instance.restart(dataclasses.replace(limits, pages=9))
    try:
        older = [random_ids(seed, 46) for seed in (1, 2)]
        crowded = generate(fragile, [*older, PROMPT], [params(**CLEAN)] * 2 + sampling[1:])
    finally:
        instance.restart(limits)
    assert fragile.stats.preemptions > preemptions
    assert bits(crowded[2:]) == cold[1:]


def test_given_tokens_score_nan_from_the_fault_on(fragile):
    clean, broken = fragile.score(PROMPT[:10], [PROMPT[10:], POISONED[10:]], use_tqdm=False)
    assert (clean.finish_reason, broken.finish_reason, broken.is_greedy) == (None, "error", False)
    assert broken.logprobs[:10] == clean.logprobs[:10]
    assert np.isnan(broken.logprobs).tolist() == [False] * 11 + [True] * 19
    assert math.isnan(broken.cumulative_logprob)

    (output,) = generate(fragile, [POISONED], params(prompt_logprobs=1, n=2, temperature=1))
    own = [
        entries[token].logprob
        for token, entries in zip(POISONED[10:], output.prompt_logprobs[10:], strict=True)
    ]
    assert np.array_equal(own, broken.logprobs, equal_nan=True)
    assert [sample.finish_reason for sample in output.outputs] == ["error"] * 2


def test_a_stream_ends_with_the_error(fragile):
    async def last_output(prompt, sampling):
        return [output async for output in engine.generate({"prompt_token_ids": prompt}, sampling)][-1]

    engine = AsyncLLM.from_llm(fragile)
    for prompt, sampling in (PROMPT, params(**DOOMED)), (POISONED, params(prompt_logprobs=0)):
        streamed = asyncio.run(last_output(prompt, sampling))
        assert streamed.outputs[0].finish_reason == "error"
        assert bits([streamed]) == bits(generate(fragile, [prompt], sampling))
    engine.shutdown()


def test_a_poisoned_draft_counts_only_if_it_is_drawn(fragile_model, monkeypatch):
    spec = {"model": str(fragile_model), "num_speculative_tokens": 3, "adaptive": False}
    plain, drafting = (
        small_llm(fragile_model, **SPECULATION_SIZES, speculative_config=s) for s in (None, spec)
    )
    set_logit(
        monkeypatch, drafting._instance.runner.drafter._decoder, POISON, 1000
    )  # so every draft is the poison
    sampling = [params(**DOOMED | {"seed": seed}) for seed in range(4)]
    outputs = generate(drafting, [PROMPT] * 4, sampling)
    assert bits(outputs) == bits(generate(plain, [PROMPT] * 4, sampling))
    assert {output.outputs[0].finish_reason for output in outputs} == {"error"}
    assert 0 < drafting.stats.accepted_tokens < drafting.stats.drafted_tokens


@pytest.mark.parametrize("fault", [math.nan, -math.nan, math.inf])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"temperature": 1, "top_k": 1},
        {"temperature": 0.5, "min_p": 0.1, "top_k": 3, "top_p": 0.5},
        {"allowed_token_ids": [8, 9]},
        {"stop_token_ids": [7], "min_tokens": 3},
        {"repetition_penalty": 2},
    ],
    ids=str,
)
def test_no_option_hides_one_bad_logit(llm, monkeypatch, fault, options):
    set_logit(monkeypatch, llm._instance.runner.model, 7, fault)
    (sample,) = generate(llm, [[7]], params(**options))[0].outputs
    assert (sample.finish_reason, sample.token_ids) == ("error", [])
    assert llm.score([[7]], [[8]], params(**options), use_tqdm=False)[0].finish_reason == "error"
