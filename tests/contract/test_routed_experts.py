"""The experts that each token chose: transformers' choices, with no hole under any disturbance."""

import asyncio
import base64
import io
import json
from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from jaxinfer import AsyncLLM, KVBundle
from jaxinfer.generate import main
from jaxinfer.sampling_params import RequestOutputKind
from jaxinfer.verify.__main__ import main as verify
from jaxinfer.verify.subject import Subject
from jaxinfer.verify.traffic import generated, results_of
from tests.contract.speculation.heads import TAPS, eagle1, eagle3, save_head
from tests.support import stepping
from tests.support.helpers import FEW_BUCKETS, SIZES, bits, generate, params, random_ids, small_llm
from tests.support.tiny import GPT_OSS, QWEN_3_MOE, save_model
from tests.verify.test_command import FLAGS

on_gpu, exhaustive = pytest.mark.gpu_experts, pytest.mark.exhaustive

ON = SIZES | FEW_BUCKETS | {"enable_return_routed_experts": True}
NGRAM = {"method": "ngram", "num_speculative_tokens": 1, "prompt_lookup_max": 2, "adaptive": False}
PROMPT = random_ids(0, 70)
PROMPTS = [PROMPT, [*PROMPT[:40], 1], [1, 2] * 5]
EACH = [
    params(temperature=1, seed=1, n=2, max_tokens=30),
    params(max_tokens=40, prompt_logprobs=1),
    params(temperature=2, seed=2, max_tokens=60, allowed_token_ids=[1, 2]),  # drafts are often right
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("routed"), **QWEN_3_MOE)


@pytest.fixture(scope="module")
def shared_subject(model):
    return Subject(model, ON)


@pytest.fixture
def subject(shared_subject):
    shared_subject.restart()
    return shared_subject


@pytest.fixture(scope="module")
def expected(shared_subject):
    """Each request alone, with nothing cached."""
    shared_subject.restart(prefix_caching=False, seats=1, overlap=False)
    return generate(shared_subject.llm, PROMPTS, EACH)


def experts(outputs):
    return [sample.routed_experts.tolist() for output in outputs for sample in output.outputs]


def same(outputs, expected):
    return (bits(outputs), experts(outputs)) == (bits(expected), experts(expected))


def from_json(text):
    return np.load(io.BytesIO(base64.b64decode(text))).tolist()


def transformers_choices(model, ids):
    """Best first, and for each how far its logit is from the next one's."""
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        logits = torch.stack(reference(torch.tensor([ids]), output_router_logits=True).router_logits, 1)
    values, order = logits.topk(reference.config.num_experts_per_tok + 1)
    return order[..., :-1].numpy(), (values[..., :-1] - values[..., 1:]).numpy()


@on_gpu
def test_they_are_transformers_choices_for_every_token_but_the_last(model, expected):
    sample = expected[0].outputs[1]
    theirs, gaps = transformers_choices(model, (PROMPT + sample.token_ids)[:-1])
    assert (sample.routed_experts.shape, sample.routed_experts.dtype) == ((99, 2, 3), np.uint8)
    # Rounding may flip a near tie, and that changes what the next layer sees.
    agree = (sample.routed_experts == theirs).all(-1)
    assert agree[gaps[:, 0].min(-1) > 0.1, 0].all() and agree.mean() > 0.85


@exhaustive
@pytest.mark.parametrize("config", [QWEN_3_MOE | {"num_hidden_layers": 3, "mlp_only_layers": [1]}, GPT_OSS])
def test_in_float32_all_are_transformers_also_behind_a_window_or_beside_a_dense_layer(tmp_path, config):
    llm, prompt = small_llm(save_model(tmp_path, **config), **ON, dtype="float32"), random_ids(1, 300)
    first, again = (generate(llm, [prompt], params(max_tokens=40))[0] for _ in range(2))
    theirs, _ = transformers_choices(tmp_path, (prompt + first.outputs[0].token_ids)[:-1])
    assert experts([first]) == experts([again]) == [theirs.tolist()]
    assert again.num_cached_tokens == 288 and bool(llm.stats.freed_window_pages) == (config is GPT_OSS)
    bundle = llm.export_kv(prompt)
    llm.reset_prefix_cache()
    assert llm.import_kv(bundle) == 288 and same(generate(llm, [prompt], params(max_tokens=40)), [first])


@on_gpu
def test_batching_prefix_hits_and_preemption_leave_no_hole(subject, expected):
    llm = subject.llm
    assert same(generate(llm, PROMPTS, EACH), expected)
    subject.restart()
    llm.score([PROMPT[:20]], [PROMPT[20:]], use_tqdm=False)  # which asks for no experts itself
    assert same(hit := generate(llm, PROMPTS, EACH), expected) and hit[0].num_cached_tokens == 64
    subject.restart(pages=9)
    preemptions = llm.stats.preemptions
    assert same(generate(llm, PROMPTS, EACH), expected) and llm.stats.preemptions > preemptions


@on_gpu
def test_rejected_drafts_leave_no_trace_and_a_grammar_no_hole(model, subject, expected):
    llm = small_llm(model, **ON, speculative_config=NGRAM)
    assert same(generate(llm, PROMPTS, EACH), expected)
    assert llm.stats.drafted_tokens > llm.stats.accepted_tokens > 0
    # The next turn finds the pages that drafts have been in. It is launched in two halves.
    turn, guided = (
        PROMPTS[2] + expected[2].outputs[0].token_ids,
        params(structured_outputs={"regex": "a{20}"}),
    )
    assert same(hit := generate(llm, [turn], guided), generate(subject.llm, [turn], guided))
    assert hit[0].num_cached_tokens == 64 and experts(hit)[0][:69] == experts(expected)[-1]


@exhaustive
@pytest.mark.parametrize("method", ["draft_model", "eagle", "eagle3"])
def test_a_drafters_own_layers_leave_no_trace(model, subject, expected, tmp_path, method):
    if method == "draft_model":  # whose experts are other ones
        drafter = save_model(tmp_path, seed=1, **QWEN_3_MOE)
    else:
        drafter = save_head(tmp_path, *(eagle1() if method == "eagle" else eagle3(**TAPS)))
    drafts = {"model": drafter, "num_speculative_tokens": 2, "adaptive": False}
    drafting = Subject(model, ON | {"speculative_config": drafts})
    llm = drafting.llm
    assert same(generate(llm, PROMPTS, EACH), expected)
    assert llm.stats.drafted_tokens > llm.stats.accepted_tokens > 0
    assert same(hit := generate(llm, PROMPTS, EACH), expected) and hit[0].num_cached_tokens
    drafting.restart(pages=9)
    assert same(generate(llm, PROMPTS, EACH), expected) and llm.stats.preemptions
    assert llm.export_kv(PROMPT).digest == subject.llm.export_kv(PROMPT).digest


@on_gpu
def test_they_travel_with_the_kv_and_change_no_bit(model, subject, expected):
    llm, plain = subject.llm, small_llm(model, **FEW_BUCKETS)
    outputs = generate(plain, PROMPTS, EACH)
    assert (bits(outputs), plain.fingerprint) == (bits(expected), llm.fingerprint)
    assert outputs[0].outputs[0].routed_experts is None
    bundle, bare = KVBundle.from_bytes(llm.export_kv(PROMPT).to_bytes()), plain.export_kv(PROMPT)
    assert bundle.routed_experts.tolist() == experts(expected)[0][:70] and bare.routed_experts is None
    assert bundle.kv.tobytes() == bare.kv.tobytes() and plain.import_kv(bundle) == 64
    with pytest.raises(ValueError, match="Export it from one that has enable_return_routed_experts"):
        llm.import_kv(bare)
    for damaged in (None, bundle.routed_experts[::-1], bundle.routed_experts[1:]):
        with pytest.raises(ValueError, match="damaged"):
            replace(bundle, routed_experts=damaged).verify()

    # The import takes the pages of a request whose last step has not been read.
    other = random_ids(5, 60)
    alone = generate(llm, [other], params(max_tokens=2))
    subject.restart(pages=5)
    job = subject.instance.intake.generation(other, params(max_tokens=2))
    stream = stepping.submit(llm, [job])
    while not job.samples[0].progress.computed or job.samples[0].uncomputed:
        stepping.step(llm)
    subject.instance.worker.call(subject.instance.loop.engine.scheduler.remove, job.samples[0])
    assert not stepping.has_ended(job) and llm.import_kv(bundle) == 64
    assert same(stepping.finish(llm, stream), alone)
    (hit,) = generate(llm, [PROMPT], params(temperature=1, seed=1, max_tokens=4))
    assert hit.num_cached_tokens == 64 and experts([hit]) == [experts(expected)[0][:73]]


@exhaustive
@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_tensor_and_context_ranks_give_one_devices(model, subject):
    llm = small_llm(model, **ON, tensor_parallel_size=2, decode_context_parallel_size=2)
    prompt = random_ids(2, 530)  # two segments
    alone = generate(subject.llm, [prompt])
    assert same(generate(llm, [prompt]), alone)
    assert llm.export_kv(prompt).digest == (bundle := subject.llm.export_kv(prompt)).digest
    llm.reset_prefix_cache()
    assert llm.import_kv(bundle) == 528 and same(generate(llm, [prompt]), alone)


def test_a_prompts_start_can_be_left_out(subject, expected, tiny_model):
    start = {"routed_experts_prompt_start": 70}
    starts = [params(temperature=1, seed=1, max_tokens=30, **start), params(max_tokens=1, **start)]
    outputs = generate(subject.llm, [PROMPT] * 2, starts)
    assert experts(outputs)[0] == experts(expected)[0][70:]
    assert outputs[1].outputs[0].routed_experts.shape == (0, 2, 3)
    with pytest.raises(ValueError, match=r"routed_experts_prompt_start .* the prompt's 69 tokens"):
        generate(subject.llm, [PROMPT[1:]], starts[0])
    with pytest.raises(ValueError, match="routed_experts_prompt_start needs enable_return_routed_experts"):
        generate(small_llm(tiny_model), [PROMPT], starts[0])
    with pytest.raises(ValueError, match="enable_return_routed_experts needs a model with experts"):
        small_llm(tiny_model, **ON)


def test_a_stream_has_them_at_its_end_and_an_abort_as_far_as_it_came(model, subject, expected):
    async def deltas():
        sampling = EACH[2].clone()
        sampling.output_kind = RequestOutputKind.DELTA
        return [output async for output in AsyncLLM(model, **ON).generate(PROMPTS[2], sampling, "a")]

    *earlier, last = asyncio.run(deltas())
    assert experts([last]) == experts(expected)[-1:]
    assert earlier and all(output.outputs[0].routed_experts is None for output in earlier)

    jobs = [subject.instance.intake.generation(*pair) for pair in ((PROMPTS[2], EACH[2]), (PROMPT, params()))]
    stream = stepping.submit(subject.llm, jobs)
    stepping.step(subject.llm, 4)
    subject.instance.abort([stream]).result()
    begun, waiting = (output.outputs[0] for output in stepping.finish(subject.llm, stream))
    assert begun.routed_experts.tolist() == experts(expected)[-1][: 9 + len(begun.token_ids)]
    assert (begun.finish_reason, waiting.token_ids, waiting.routed_experts) == ("abort", [], None)


def test_the_server_and_result_files_hold_them_as_vllms_server_does(model, subject, tmp_path):
    pytest.importorskip("fastapi")
    from tests.serve.servers import CHAT, COMPLETIONS, HELLO, KEY
    from tests.serve.test_wind_down import in_this_process

    asked = {"temperature": 0, "max_tokens": 4, "routed_experts_prompt_start": 2}
    (offline,) = subject.llm.chat(HELLO, params(**asked, ignore_eos=False), use_tqdm=False)
    ids, (wanted,) = offline.prompt_token_ids, experts([offline])
    with in_this_process(subject.llm, api_key=[KEY], max_reply_entries=40) as server:
        whole = server.post(CHAT, messages=HELLO, **asked)["choices"][0]
        *_, last = server.chunks(COMPLETIONS, prompt=ids, **asked)
        assert "max-reply-entries" in server.refusal(COMPLETIONS, prompt=[1] * 300, **asked)["message"]
    assert from_json(whole["routed_experts"]) == from_json(last["choices"][0]["routed_experts"]) == wanted

    (source := tmp_path / "in.jsonl").write_text(json.dumps({"prompt_token_ids": ids} | asked))
    flags = ["--model", model, *(f"--{name}={value}" for name, value in (SIZES | FEW_BUCKETS).items())]
    flags += ["--input", str(source), "--output", str(output := tmp_path / "out.jsonl")]
    assert main([*flags, "--enable-return-routed-experts"]) == 0
    assert from_json(json.loads(output.read_text())["outputs"][0]["routed_experts"]) == wanted
    with pytest.raises(ValueError, match="--enable-return-routed-experts"):
        main([*flags, "--resume"])


def test_verify_tells_the_experts_from_the_tokens(subject):
    (output,) = generate(subject.llm, [PROMPT], [params(max_tokens=3, logprobs=0, prompt_logprobs=1)])
    (result,) = results_of([output])
    assert "experts" in result[-1].place
    assert [entry.token for entry in generated(result)] == output.outputs[0].token_ids


@exhaustive
def test_verify_passes(model):
    assert verify(["--model", model, "--devices=[0]", "--enable-return-routed-experts", *FLAGS]) == 0
