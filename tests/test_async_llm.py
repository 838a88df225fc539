import asyncio
import threading
from contextlib import aclosing, contextmanager

import pytest

from jaxinfer import AsyncLLM, CompletionOutput
from jaxinfer.sampling_params import RequestOutputKind
from tests.support.helpers import bits, generate, params, random_ids, small_llm

DELTA, CUMULATIVE, FINAL_ONLY = (RequestOutputKind[name] for name in ("DELTA", "CUMULATIVE", "FINAL_ONLY"))
ENDLESS = params(max_tokens=1200)


@pytest.fixture
def engine(llm):
    engine = AsyncLLM.from_llm(llm)
    yield engine
    engine.shutdown()
    assert held_pages(llm) == 0


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 300))


def held_pages(llm):
    return llm._instance.worker.call(lambda: sum(llm._instance.loop.engine.scheduler.pool.holders))


async def collect(stream):
    return [output async for output in stream]


def joined(deltas):
    whole = deltas[0]
    samples = {}
    for piece in (piece for output in deltas for piece in output.outputs):
        sample = samples.setdefault(piece.index, CompletionOutput(piece.index, "", [], None, []))
        assert not sample.finished()
        sample.text += piece.text
        sample.token_ids += piece.token_ids
        sample.logprobs += piece.logprobs
        sample.cumulative_logprob = piece.cumulative_logprob
        sample.finish_reason, sample.stop_reason = piece.finish_reason, piece.stop_reason
    whole.outputs = [samples[index] for index in sorted(samples)]
    return whole


@contextmanager
def paced(llm):
    """Each step waits for a release, so the reader sees them one at a time however slow it is."""
    turns, step = threading.Semaphore(3), llm._instance.loop._step
    llm._instance.loop._step = lambda: (turns.acquire(timeout=0.2), step())
    try:
        yield turns
    finally:
        del llm._instance.loop._step


async def step_by_step(engine, prompt, sampling):
    outputs = []
    with paced(engine.llm) as turns:
        async for output in engine.generate(prompt, sampling):
            outputs.append(output)
            turns.release()
    return outputs


@pytest.mark.parametrize("kind", [DELTA, CUMULATIVE, FINAL_ONLY])
def test_concurrent_streams_give_the_offline_bits(llm, engine, kind):
    prompts = ["Some text", *(random_ids(seed, 5 + 9 * seed) for seed in range(1, 20))]
    variants = [{}, {"temperature": 1, "seed": 5, "n": 3, "prompt_logprobs": 1}, {"max_tokens": 1}]
    sampling = [params(**variants[i % 3], output_kind=kind) for i in range(len(prompts))]
    expected = generate(llm, prompts, sampling)

    async def main():
        return await asyncio.gather(*map(collect, map(engine.generate, prompts, sampling)))

    streams = run(main())
    for stream in streams:
        assert [output.finished for output in stream] == [False] * (len(stream) - 1) + [True]
    assert (max(map(len, streams)) == 1) == (kind is FINAL_ONLY)
    found = [joined(stream) if kind is DELTA else stream[-1] for stream in streams]
    assert bits(found) == bits(expected)
    assert [output.outputs for output in found] == [output.outputs for output in expected]
    assert {output.fingerprint for output in found} == {llm.fingerprint}


@pytest.mark.parametrize("include", [False, True])
def test_no_piece_of_a_stop_string_leaks(llm, engine, include):
    options = {"temperature": 1, "seed": 3, "max_tokens": 40, "allowed_token_ids": list(range(64, 90))}
    text = generate(llm, "a", params(**options))[0].outputs[0].text
    sampling = params(**options, stop=[text[20:25]], include_stop_str_in_output=include, output_kind=DELTA)
    deltas = run(step_by_step(engine, "a", sampling))
    assert len(deltas) > 10
    (sample,) = joined(deltas).outputs
    assert (sample.text, sample.stop_reason) == (text[: 25 if include else 20], text[20:25])


def test_a_step_may_add_several_tokens(llm, tiny_model):
    config = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 1, "adaptive": False}
    engine = AsyncLLM.from_llm(small_llm(tiny_model, speculative_config=config))
    options = {"max_tokens": 40, "allowed_token_ids": [64, 65], "output_kind": DELTA}
    text = generate(llm, "abab", params(**options))[0].outputs[0].text
    for sampling in (params(**options), params(**options, stop=[text[9:30]])):
        before = engine.llm.stats.accepted_tokens
        deltas = run(step_by_step(engine, "abab", sampling))
        assert engine.llm.stats.accepted_tokens > before
        assert len(deltas) > 2 and max(len(output.outputs[0].token_ids) for output in deltas) > 1
        assert bits([joined(deltas)]) == bits(generate(llm, "abab", sampling))


def test_an_unseeded_request_reports_the_seed_that_replays_it(llm, engine):
    first, second = (run(collect(engine.generate("Hi", params(temperature=1))))[-1] for _ in range(2))
    assert bits([first]) != bits([second])
    assert bits([second]) == bits(generate(llm, "Hi", params(temperature=1, seed=second.seed)))


def test_abort_ends_running_and_waiting_requests(llm, engine):
    async def main():
        names = [str(i) for i in range(20)]  # more than there are seats
        streams = [engine.generate(name, ENDLESS, name) for name in names]
        await anext(streams[0])
        tasks = [asyncio.create_task(collect(stream)) for stream in streams]
        await asyncio.sleep(0)
        assert held_pages(llm)
        await engine.abort([*names, "unknown"])
        assert held_pages(llm) == 0
        return [outputs[-1] for outputs in await asyncio.gather(*tasks)]

    for output in run(main()):
        assert output.finished and output.outputs[0].finish_reason == "abort"


def test_closing_or_cancelling_a_reader_frees_its_pages(llm, engine):
    async def main():
        async with aclosing(engine.generate("a", ENDLESS, "same")) as stream:
            await anext(stream)
            assert held_pages(llm)
        assert held_pages(llm) == 0
        stream = engine.generate("a", ENDLESS, "same")
        await anext(stream)
        task = asyncio.create_task(collect(stream))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert held_pages(llm) == 0

    before = llm.stats.generated_tokens
    run(main())
    assert llm.stats.generated_tokens - before < ENDLESS.max_tokens


def test_a_reader_that_pauses_stalls_nobody_and_misses_nothing(llm, engine):
    sampling = params(max_tokens=30, output_kind=DELTA)

    async def main():
        slow = engine.generate("slow", sampling)
        first = await anext(slow)
        await collect(engine.generate("quick", params(max_tokens=40)))
        assert held_pages(llm) == 0
        return [first, *await collect(slow)]

    deltas = run(main())
    assert len(deltas) <= 2
    assert bits([joined(deltas)]) == bits(generate(llm, "slow", sampling))


def test_cache_salt_keeps_prefixes_apart(engine):
    def cached(salt):
        prompt = {"prompt_token_ids": random_ids(77, 40), "cache_salt": salt}
        return run(collect(engine.generate(prompt, params(max_tokens=1))))[-1].num_cached_tokens

    assert [cached(salt) for salt in ("a", "b", None, "a")] == [0, 0, 0, 32]


def test_a_refusal_harms_no_other_request(llm, engine):
    async def main():
        good = engine.generate("good", params(max_tokens=100), "taken")
        await anext(good)
        for message, args, extra in [
            ("vocabulary", ([10**6], params()), {}),
            ("too long", ([1] * 2000, params()), {}),
            ("sampling_params", ("a", {}), {}),
            ("still running", ("a", params(), "taken"), {}),
            ("lora_request", ("a", params()), {"lora_request": 1}),
        ]:
            with pytest.raises(ValueError, match=message):
                await anext(engine.generate(*args, **extra))
        return (await collect(good))[-1]

    assert bits([run(main())]) == bits(generate(llm, "good", params(max_tokens=100)))


def test_the_blocking_api_shares_the_engine(llm, engine):
    sampling = params(max_tokens=40)
    expected = generate(llm, ["streamed", "blocking"], sampling)

    async def main():
        stream = engine.generate("streamed", sampling)
        first = await anext(stream)
        blocking = await asyncio.to_thread(generate, llm, "blocking", sampling)
        return [[first, *await collect(stream)][-1], *blocking]

    assert bits(run(main())) == bits(expected)


def test_a_dead_engine_fails_its_requests(llm, engine, monkeypatch):
    async def main():
        await engine.check_health()
        stream = engine.generate("a", ENDLESS)
        await anext(stream)
        monkeypatch.setattr(llm._instance.runner, "launch", lambda step: 1 / 0)
        for doomed in (collect(stream), collect(engine.generate("b", params())), engine.check_health()):
            with pytest.raises(RuntimeError, match="dead: it raised ZeroDivisionError"):
                await doomed

    run(main())


def test_shutdown_aborts_and_then_refuses(engine):
    async def main():
        stream = engine.generate("a", ENDLESS)
        await anext(stream)
        engine.shutdown()
        assert (await collect(stream))[-1].outputs[0].finish_reason == "abort"
        with pytest.raises(RuntimeError, match="shut down"):
            await anext(engine.generate("a"))

    run(main())


def test_an_engine_on_several_processes_is_refused(llm, monkeypatch):
    monkeypatch.setitem(vars(llm._instance.description), "spans_hosts", True)
    with pytest.raises(ValueError, match="spans several processes"):
        AsyncLLM.from_llm(llm)
