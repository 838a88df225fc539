"""Filters and penalties against transformers' processors, and draws against their exact distribution."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf
from scipy import stats

from jaxinfer import SamplingParams
from jaxinfer.engine.engine import Purpose
from jaxinfer.runtime.sampling.sampler import SHORT_HISTORY, Sampler
from tests.engine.test_scheduler import plain_request
from tests.support.helpers import bits, chosen_logprobs, generate, params, random_ids, small_llm
from tests.support.tiny import END_OF_TURN, EOS, SHAPE

pytestmark = pytest.mark.gpu_core

VOCAB = SHAPE["vocab_size"]
PROMPT = random_ids(0, 30, vocab_size=40)


def whole_vocabulary(tiny_model, mode):
    return small_llm(tiny_model, logprobs_mode=mode, max_logprobs=-1)


@pytest.fixture(scope="module")
def raw(tiny_model):
    return whole_vocabulary(tiny_model, "raw_logits")


@pytest.fixture(scope="module")
def processed(tiny_model):
    return whole_vocabulary(tiny_model, "processed_logprobs")


def dense(entries):
    assert sorted(entries) == list(range(VOCAB))  # and so none of the head's padding
    return np.array([entries[token].logprob for token in range(VOCAB)], np.float32)


def counted(frequency, presence):
    """OpenAI's penalties, which transformers lacks."""

    def process(ids, scores):
        counts = torch.bincount(ids[0, len(PROMPT) :], minlength=VOCAB)
        return scores - frequency * counts - presence * (counts > 0)

    return process


def allowing(ids):
    return hf.SuppressTokensLogitsProcessor([token for token in range(VOCAB) if token not in ids])


FEW = [3, 7, 20, 33, 64, 300]
CASES = {
    "temperature": ({"temperature": 0.3}, [hf.TemperatureLogitsWarper(0.3)]),
    "top_k": ({"top_k": 7}, [hf.TopKLogitsWarper(7)]),
    "top_k of one": ({"top_k": 1}, [hf.TopKLogitsWarper(1)]),
    "top_k past the vocabulary": ({"top_k": 10**12}, []),
    "top_p": ({"top_p": 0.6}, [hf.TopPLogitsWarper(0.6)]),
    "tiny top_p": ({"top_p": 1e-300}, [hf.TopKLogitsWarper(1)]),
    "top_p just under one": ({"top_p": 1 - 1e-7}, []),
    "min_p": ({"min_p": 0.2}, [hf.MinPLogitsWarper(0.2)]),
    "min_p of one": ({"min_p": 1.0}, [hf.TopKLogitsWarper(1)]),
    "repetition": ({"repetition_penalty": 1.7}, [hf.RepetitionPenaltyLogitsProcessor(1.7)]),
    "bias": (
        {"logit_bias": {0: 2.0, 300: -math.inf}},
        [
            hf.SequenceBiasLogitsProcessor([[[300], -math.inf]]),
            lambda _, s: s + 2 * (torch.arange(VOCAB) == 0),
        ],
    ),
    "min_tokens": (
        {"min_tokens": 5, "stop_token_ids": [9], "logit_bias": {9: -30.0}},
        [
            hf.SequenceBiasLogitsProcessor([[[9], -30.0]]),
            hf.MinNewTokensLengthLogitsProcessor(len(PROMPT), 5, [EOS, END_OF_TURN, 9]),
        ],
    ),
    "frequency and presence": (
        {"allowed_token_ids": FEW, "frequency_penalty": 0.6, "presence_penalty": -0.4},
        [allowing(FEW), counted(0.6, -0.4)],
    ),
    "all in vLLM's order": (
        {"logit_bias": {7: 3.0}, "repetition_penalty": 1.2, "frequency_penalty": 0.5, "temperature": 0.7}
        | {"min_p": 0.01, "top_k": 50, "top_p": 0.8},
        [
            hf.SequenceBiasLogitsProcessor([[[7], 3.0]]),
            hf.RepetitionPenaltyLogitsProcessor(1.2),
            counted(0.5, 0),
            hf.TemperatureLogitsWarper(0.7),
            hf.MinPLogitsWarper(0.01),
            hf.TopKLogitsWarper(50),
            hf.TopPLogitsWarper(0.8),
        ],
    ),
}


def check_against(raw, processed, options, processors):
    sampling = params(**{"temperature": 1.0} | options, seed=3, logprobs=-1)
    ours, logits = (generate(llm, [PROMPT], sampling)[0].outputs[0] for llm in (processed, raw))
    assert ours.token_ids == logits.token_ids
    for step, (found, untouched) in enumerate(zip(ours.logprobs, logits.logprobs, strict=True)):
        ids, scores = torch.tensor([PROMPT + ours.token_ids[:step]]), torch.tensor(dense(untouched))[None]
        for process in processors:
            scores = process(ids, scores)
        np.testing.assert_allclose(dense(found), scores.log_softmax(-1)[0], atol=1e-5, rtol=1e-6)
    (score,) = processed.score([PROMPT], [ours.token_ids], sampling, use_tqdm=False)
    assert score.logprobs == chosen_logprobs(ours)
    return ours


@pytest.mark.parametrize("case", CASES)
def test_processed_logprobs_match_transformers_and_scoring_repeats_them(raw, processed, case):
    check_against(raw, processed, *CASES[case])


def test_bad_words(raw, processed):
    tokenizer = raw.get_tokenizer()
    a, b, c = tokenizer.encode("abc", add_special_tokens=False)
    options = {
        "allowed_token_ids": [a, b, c, 70],
        "bad_words": ["c", "ab", "bba"],
        "logit_bias": {b: 2},
        "max_tokens": 60,
    }
    banned = hf.NoBadWordsLogitsProcessor([[c], [a, b], [b, b, a]])
    text = check_against(
        raw,
        processed,
        options,
        [allowing([a, b, c, 70]), hf.SequenceBiasLogitsProcessor([[[b], 2.0]]), banned],
    ).text
    assert "a" in text and "bb" in text
    assert not any(word in text for word in options["bad_words"])


def test_a_bad_word_cannot_begin_in_the_prompt(llm):
    a, b = llm.get_tokenizer().encode("ab", add_special_tokens=False)
    (output,) = generate(llm, [[a]], params(bad_words=["ab"], logit_bias={b: 100}, max_tokens=1))
    assert output.outputs[0].token_ids == [b]


def test_penalties_look_all_the_way_back_as_a_request_grows_past_the_short_history():
    layout = SimpleNamespace(max_logprobs=20, table_length=2 * SHORT_HISTORY, max_length=2 * SHORT_HISTORY)
    sampler, request = Sampler(layout, VOCAB, "raw_logprobs", True), plain_request([0] * SHORT_HISTORY, 9)
    request.asked.params.repetition_penalty = 2
    histories = []
    for _ in range(2):
        histories.append(sampler.needs(Purpose.DRAW, {request}).history)
        request.append(1)
    assert histories == [SHORT_HISTORY, SHORT_HISTORY + 1]


@pytest.mark.parametrize("options", [{"temperature": 1.0}, {"temperature": 0.6, "top_k": 60, "top_p": 0.9}])
def test_draws_follow_the_exact_distribution(processed, options):
    sampling = params(**options, seed=11, max_tokens=1, logprobs=-1)
    exact = np.exp(dense(generate(processed, [[5]], sampling)[0].outputs[0].logprobs[0]).astype(np.float64))
    sampling.n, sampling.logprobs = 8000, None
    drawn = [sample.token_ids[0] for sample in generate(processed, [[5]], sampling)[0].outputs]
    counts, expected = np.bincount(drawn, minlength=VOCAB), 8000 * exact / exact.sum()
    assert not counts[exact == 0].any()
    common = expected >= expected[expected > 5].min()
    rare = [(x[~common].sum(),) * bool(expected[~common].sum()) for x in (counts, expected)]
    assert stats.chisquare([*counts[common], *rare[0]], [*expected[common], *rare[1]]).pvalue > 1e-3


TIED = {"logit_bias": {200: 1e10, 12: 1e10, 77: 1e10}}  # large enough to swallow the logits


def test_ties_go_to_the_lowest_id_and_all_survive_a_cut(processed):
    (greedy,) = generate(processed, [PROMPT], params(**TIED, max_tokens=1, logprobs=3))[0].outputs
    assert [(token, entry.rank) for token, entry in greedy.logprobs[0].items()] == [
        (12, 1),
        (77, 2),
        (200, 3),
    ]
    (alone,) = generate(processed, [PROMPT], params(**TIED, max_tokens=1, logprobs=0))[0].outputs
    assert alone.logprobs[0][12].rank == 3  # outside the top k, a rank counts all that tie
    for cut in ({"top_k": 2}, {"top_p": 0.01}):
        sampling = params(**TIED, **cut, temperature=1, seed=0, max_tokens=40, logprobs=4)
        (sample,) = generate(processed, [PROMPT], sampling)[0].outputs
        assert [p.logprob for p in sample.logprobs[0].values()] == pytest.approx(
            [-math.log(3)] * 3 + [-math.inf]
        )
        assert set(sample.token_ids) == {12, 77, 200}


@pytest.mark.parametrize(
    "options", [TIED, {"logit_bias": {200: 3e38, 12: 2e38}}], ids=["tied", "tied once scaled"]
)
def test_a_top_k_of_one_draws_the_greedy_token(llm, processed, options):
    greedy = generate(llm, [PROMPT], params(**options))[0].outputs[0].token_ids
    sampling = [params(**options, temperature=0.5, top_k=1, n=3), params(temperature=1, top_k=5)]
    for engine in (llm, processed):
        for count in (1, 2):
            samples = generate(engine, [PROMPT] * count, sampling[:count])[0].outputs
            assert [sample.token_ids for sample in samples] == [greedy] * 3
    assert chosen_logprobs(samples[0]) == [0] * 12


def test_a_temperature_costs_no_pass_and_no_neighbour_moves_its_tokens(llm, processed, monkeypatch):
    workspace, launched = llm._instance.runner._workspace, set()
    run = workspace.run
    monkeypatch.setattr(workspace, "run", lambda key, *a, **k: (launched.add(key[0]), run(key, *a, **k))[1])
    sampling = params(temperature=0.7, seed=0, n=4, max_tokens=40)
    alone = generate(llm, [PROMPT], sampling)
    assert launched - {"write", "step", "begin", "layers", "finish"} == {"head", "draw", "report"}
    neighbour = params(temperature=0.3, min_p=0.1, top_k=9, top_p=0.9, max_tokens=40)
    assert bits(generate(llm, [PROMPT] * 2, [sampling, neighbour]))[:1] == bits(alone)
    reported = generate(processed, [PROMPT], sampling)[0].outputs
    assert [sample.token_ids for sample in reported] == [sample.token_ids for sample in alone[0].outputs]


@pytest.mark.parametrize(
    "extreme",
    [
        {"temperature": 1e-9},
        {"temperature": 2},
        {"repetition_penalty": 1.2e-38, "temperature": 0.01, "top_p": 0.5},
        {"repetition_penalty": 3e38, "allowed_token_ids": PROMPT[:2], "top_k": 1},
        {"logit_bias": {1: 3e38, 2: -3e38}, "temperature": 0.01, "min_p": 1e-30},
    ],
    ids=str,
)
def test_extreme_values_give_no_nan_and_harm_no_other_request(processed, extreme):
    alone = generate(processed, [PROMPT])
    wild, beside = generate(processed, [PROMPT] * 2, [params(**{"temperature": 1} | extreme), params()])
    assert all(-math.inf < value <= 0 for value in chosen_logprobs(wild.outputs[0]))
    assert bits([beside]) == bits(alone)


def test_top_logprobs_and_ranks_agree_with_a_full_sort(raw):
    sampling = params(temperature=1.5, seed=0, logprobs=-1, prompt_logprobs=-1)
    (whole,) = generate(raw, [PROMPT], sampling)
    for count in (0, 1, 3):
        sampling.logprobs = sampling.prompt_logprobs = count
        (few,) = generate(raw, [PROMPT], sampling)
        tokens = PROMPT[1:] + few.outputs[0].token_ids
        positions = (output.prompt_logprobs[1:] + output.outputs[0].logprobs for output in (few, whole))
        for token, found, everything in zip(tokens, *positions, strict=True):
            order = np.argsort(-dense(everything), kind="stable").tolist()
            assert list(found) == list(dict.fromkeys([token, *order[:count]]))
            assert all(
                entry == everything[key] and entry.rank == order.index(key) + 1
                for key, entry in found.items()
            )


def test_the_four_modes_agree(llm, tiny_model, raw, processed):
    sampling = params(temperature=0.5, seed=1, max_tokens=1, logprobs=0, prompt_logprobs=0)
    engines = llm, raw, processed, whole_vocabulary(tiny_model, "processed_logits")
    outputs = [generate(engine, [PROMPT], sampling)[0] for engine in engines]
    sampling.logprobs = -1
    logits = torch.tensor(dense(generate(raw, [PROMPT], sampling)[0].outputs[0].logprobs[0]))
    expected = [logits.log_softmax(0), logits, (2 * logits).log_softmax(0), 2 * logits]
    for output, values in zip(outputs, expected, strict=True):
        assert output.outputs[0].cumulative_logprob == pytest.approx(
            values[output.outputs[0].token_ids[0]].item(), abs=1e-5
        )
    assert outputs[0].prompt_logprobs == outputs[2].prompt_logprobs  # a prompt is never processed
    assert len({output.fingerprint for output in outputs}) == 4


def test_sample_i_is_the_request_with_seed_plus_i(llm):
    (output,) = generate(llm, [PROMPT], params(temperature=1, n=4, seed=2**32 - 2))
    singles = generate(llm, [PROMPT] * 4, [params(temperature=1, seed=2**32 - 2 + i) for i in range(4)])
    assert [sample.logprobs for sample in output.outputs] == [one.outputs[0].logprobs for one in singles]
    assert len({tuple(sample.token_ids) for sample in output.outputs}) == 4


def test_every_bit_of_a_seed_counts(llm):
    sampling = [params(temperature=1, seed=seed) for seed in (0, *(1 << bit for bit in range(64)))]
    outputs = generate(llm, [[5]] * len(sampling), sampling)
    assert len({tuple(output.outputs[0].token_ids) for output in outputs}) == len(sampling)


def test_unseeded_requests_differ_but_replay_and_repeat_in_a_rerun(tiny_model, llm):
    first, rerun, other = (
        generate(small_llm(tiny_model, seed=s), [PROMPT] * 2, params(temperature=1)) for s in (0, 0, 1)
    )
    assert first == rerun
    assert len({tuple(output.outputs[0].token_ids) for output in first + other}) == 4
    assert bits(generate(llm, [PROMPT], params(temperature=1, seed=first[1].seed))) == bits(first[1:])


def test_a_repeated_prompt_and_seed_is_warned_of(llm):
    with pytest.warns(UserWarning, match="same seed"):
        first, second = generate(llm, [PROMPT] * 2, SamplingParams(seed=1))
    assert first.outputs == second.outputs


def test_a_greedy_batch_runs_no_sampling_program(tiny_model):
    llm = small_llm(tiny_model)
    generate(llm, [PROMPT], params(logprobs=None, top_p=0.5))
    keys = llm._instance.runner._programs._compiled
    plain = {"weights", "zeros", "write", "begin", "layers", "finish", "head", "draw"}
    assert {key[0] for key in keys} - {"step"} == plain
    assert not any(key[2] for key in keys if key[0] == "draw")
