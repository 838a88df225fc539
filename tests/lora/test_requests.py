"""Naming an adapter: what a path or an id means, and that loading one holds nobody up."""

import asyncio
import gc
import shutil
import threading
import time
from functools import partial

import pytest

from jaxinfer import AsyncLLM, EngineArgs, LoRARequest
from jaxinfer.checkpoint.peft_format import TENSORS
from jaxinfer.instance import adapter_library
from tests.checkpoint.test_hub import NAME, hub  # noqa: F401
from tests.lora.test_invariance import PROMPT, run
from tests.runtime.test_layout import GB, layout
from tests.support.adapters import random_request
from tests.support.helpers import bits, chosen_logprobs, params, small_llm


@pytest.fixture
def reads(monkeypatch):
    """The files of each adapter that is read."""
    files, read = [], adapter_library.read_adapter
    monkeypatch.setattr(adapter_library, "read_adapter", lambda own: files.append(own) or read(own))
    return files


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved[0][0], tmp_path / "adapter")


def overwrite(folder, saved):
    (folder / TENSORS).write_bytes((saved[1][0] / TENSORS).read_bytes())


def test_new_weights_under_an_old_name_and_path_never_meet_old_kv(lora_llm, saved, folder, reads):
    request = LoRARequest("a", 1, folder)
    old, again = (run(lora_llm, [PROMPT], request)[0] for _ in range(2))
    overwrite(folder, saved)
    (new,) = run(lora_llm, [PROMPT], request)
    assert len(reads) == 2 and new.lora_request is request
    (renamed,) = run(lora_llm, [PROMPT], LoRARequest("b", 2, str(saved[1][0])))
    assert [output.num_cached_tokens for output in (old, again, new, renamed)] == [0, 144, 0, 144]
    assert bits([old]) == bits([again]) != bits([new]) == bits([renamed])
    assert old.fingerprint == again.fingerprint != new.fingerprint == renamed.fingerprint


def test_an_added_adapter_keeps_its_contents_until_it_is_loaded_in_place_or_removed(lora_llm, saved, folder):
    def digest(*args, **options):
        return lora_llm._adapters.load(LoRARequest("a", *args, **options)).digest

    first, second = (digest(9, path) for path, _ in saved)
    assert lora_llm.add_lora(LoRARequest("a", 1, folder)) and lora_llm.list_loras() == {1}
    overwrite(folder, saved)
    assert [digest(1), digest(1, folder), digest(2, folder), digest(1, saved[1][0])] == [first] * 2 + [
        second
    ] * 2
    assert digest(1, folder, load_inplace=True) == second
    shutil.rmtree(folder)
    assert digest(1) == digest(1, folder) == second
    assert [lora_llm.remove_lora(1), lora_llm.remove_lora(1), lora_llm.list_loras()] == [True, False, set()]
    with pytest.raises(ValueError, match="No adapter was added with the id 1"):
        digest(1)
    with pytest.raises(ValueError, match=r"For the adapter 'a': the folder .* does not exist"):
        digest(1, folder)


def test_only_max_cpu_loras_stay_in_memory_without_a_request(lora_llm, saved, tmp_path, reads):
    requests = [LoRARequest("a", 1, shutil.copytree(saved[0][0], tmp_path / name)) for name in "abc"]
    lora_llm._adapters.load_each(requests * 2)
    gc.collect()
    for request in reversed(requests):
        lora_llm._adapters.load(request)
    assert [files.config.parent.name for files in reads] == ["a", "b", "c", "a"]


def test_the_hub_is_asked_once_for_a_name(lora_llm, saved, hub):  # noqa: F811
    shutil.copytree(saved[0][0], hub.folder, dirs_exist_ok=True)
    load = lora_llm._adapters.load
    first = load(LoRARequest("a", 1, NAME)).digest
    assert first == load(LoRARequest("a", 1, saved[0][0])).digest
    overwrite(hub.folder, saved)
    hub.commit, hub.requests = "b" * 40, []
    lora_llm._adapters._alive.clear()
    assert load(LoRARequest("a", 1, NAME)).digest == first and not hub.requests
    assert load(LoRARequest("a", 1, NAME, load_inplace=True)).digest != first


def test_chat_and_score_take_an_adapter(lora_llm):
    lora, messages = [None, random_request(lora_llm, 0)], [[{"role": "user", "content": "Hi"}]] * 2
    outputs = lora_llm.chat(messages, params(), use_tqdm=False, lora_request=lora)
    prompts, texts = [x.prompt_token_ids for x in outputs], [x.outputs[0].token_ids for x in outputs]
    scores = lora_llm.score(prompts, texts, params(), use_tqdm=False, lora_request=lora)
    assert [score.logprobs for score in scores] == [chosen_logprobs(x.outputs[0]) for x in outputs]
    assert [score.fingerprint for score in scores] == [x.fingerprint for x in outputs]
    assert texts[0] != texts[1] and [x.lora_request for x in outputs] == lora


def test_a_slow_or_failing_load_holds_up_no_other_request(lora_llm, folder, reads, monkeypatch):
    engine, known, may_read = AsyncLLM.from_llm(lora_llm), random_request(lora_llm, 0), threading.Event()
    read = adapter_library.read_adapter
    monkeypatch.setattr(adapter_library, "read_adapter", lambda files: may_read.wait(120) and read(files))

    async def last(lora):
        return [output async for output in engine.generate(PROMPT, params(), lora_request=lora)][-1]

    async def main():
        slow = [asyncio.create_task(last(LoRARequest("a", 1, folder))) for _ in range(6)]
        await asyncio.sleep(0)
        slow.pop(0).cancel()
        with pytest.raises(ValueError, match="does not exist"):
            await last(LoRARequest("b", 2, folder / "absent"))
        assert await engine.add_lora(known) and await engine.list_loras() == {1}
        others = [await last(None), await last(LoRARequest("added", 1))]
        assert await engine.remove_lora(1) and not any(task.done() for task in slow)
        may_read.set()
        return [*others, *await asyncio.gather(*slow)]

    outputs = asyncio.run(main())
    assert len(reads) == 1 and outputs[-1].lora_request.name == "a"
    expected = [run(lora_llm, [PROMPT], x)[0] for x in (None, known, LoRARequest("a", 1, folder))]
    assert bits(outputs) == bits(expected + expected[-1:] * 4)


def test_an_abort_does_not_wait_for_a_load(lora_llm, folder, monkeypatch):
    engine, may_read, read = AsyncLLM.from_llm(lora_llm), threading.Event(), adapter_library.read_adapter
    monkeypatch.setattr(adapter_library, "read_adapter", lambda files: may_read.wait(120) and read(files))
    lora, steps = LoRARequest("a", 1, folder), lora_llm.stats.steps

    async def last(lora):
        outputs = engine.generate(PROMPT, params(n=2, temperature=1.0), "name", lora_request=lora)
        return [output async for output in outputs][-1]

    async def main():
        loading = asyncio.create_task(last(lora))
        await asyncio.sleep(0)
        try:
            await asyncio.wait_for(engine.abort("name"), 30)
        finally:
            may_read.set()
        assert [(x.finish_reason, x.token_ids) for x in (await loading).outputs] == [("abort", [])] * 2
        assert lora_llm.stats.steps == steps
        assert (await last(None)).outputs[0].finish_reason == "length"  # the id is as good as new

    asyncio.run(main())


def test_a_request_does_not_share_the_read_of_files_that_have_changed(lora_llm, saved, folder, monkeypatch):
    library, request, fit = lora_llm._adapters, LoRARequest("a", 1, folder), adapter_library.fitted
    expected = [library.load(LoRARequest("b", 2, path)).digest for path, _ in saved]
    has_read, may_end = threading.Event(), threading.Event()
    monkeypatch.setattr(
        adapter_library, "fitted", lambda *args: (has_read.set(), may_end.wait(120)) and fit(*args)
    )

    async def main():
        before = asyncio.create_task(library.load_soon(request))
        await asyncio.to_thread(has_read.wait, 120)
        overwrite(folder, saved)
        after = asyncio.create_task(library.load_soon(request))
        await asyncio.sleep(0)
        may_end.set()
        return await asyncio.gather(before, after)

    assert [adapter.digest for adapter in asyncio.run(main())] == expected


def test_a_crowd_that_loads_in_place_shares_its_reads(lora_llm, folder, reads, monkeypatch):
    request, may_end, fit = (
        LoRARequest("a", 1, folder, load_inplace=True),
        threading.Event(),
        adapter_library.fitted,
    )
    monkeypatch.setattr(adapter_library, "fitted", lambda *args: may_end.wait(120) and fit(*args))

    async def main():
        crowd = [asyncio.create_task(lora_llm._adapters.load_soon(request)) for _ in range(50)]
        await asyncio.sleep(0)
        may_end.set()
        return await asyncio.gather(*crowd)

    assert len({adapter.digest for adapter in asyncio.run(main())}) == 1
    assert 1 <= len(reads) <= 5  # one for each thread, and one that waits for a thread


@pytest.mark.exhaustive
def test_two_saves_within_a_second_show_where_files_count_whole_seconds(lora_llm, saved, folder, monkeypatch):
    version, load = adapter_library._version, lora_llm._adapters.load
    expected = [load(LoRARequest("b", 2, path)).digest for path, _ in saved]

    def coarse(path):
        return tuple((*file[:-2], *(ns - ns % 10**9 for ns in file[-2:])) for file in version(path))

    monkeypatch.setattr(adapter_library, "_version", coarse)
    time.sleep(1.02 - time.time() % 1)
    (folder / TENSORS).touch()
    first = load(LoRARequest("a", 1, folder))
    overwrite(folder, saved)
    assert [first.digest, load(LoRARequest("a", 1, folder)).digest] == expected


def test_bad_calls(llm, lora_llm, tiny_model, folder):
    request, steps = LoRARequest("a", 1, folder), lora_llm.stats.steps
    for call, message in [
        (partial(run, llm, [PROMPT], request), "needs enable_lora=True"),
        (partial(llm.add_lora, request), "needs enable_lora=True"),
        (partial(run, lora_llm, [PROMPT], str(folder)), "lora_request must be a LoRARequest, or a list"),
        (partial(run, lora_llm, [PROMPT], [request] * 2), "Got 1 prompts and 2 lora_request"),
        (partial(run, lora_llm, [PROMPT] * 2, [None, LoRARequest("b", 2, tiny_model)]), "'b': .* has no ada"),
        (partial(run, lora_llm, [PROMPT], random_request(llm, 0, 17)), "more than max_lora_rank=16"),
        (partial(lora_llm.export_kv, PROMPT, lora_request=[request]), "lora_request must be a LoRARequest"),
        (partial(lora_llm.remove_lora, "a"), "lora_id must be an integer"),
        (partial(small_llm, tiny_model, enable_lora=True, lora_dtype="float32"), "not the model's dtype"),
        (partial(EngineArgs, lora_dtype="float16"), "lora_dtype must be one of"),
        (partial(EngineArgs, max_loras=0), "max_loras must be from 1"),
        (partial(EngineArgs, default_mm_loras={"audio": "a"}), "does not support default_mm_loras"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert lora_llm.stats.steps == steps


def test_the_slots_come_out_of_the_kv_pool():
    off, on = (
        layout(74 * GB, enable_lora=enabled, max_loras=64, max_lora_rank=50) for enabled in (False, True)
    )
    slots, page = 64 * 64 * 32 * (8192 * 2 + 5120 * 2 + 18432 * 3) * 2, 64 * 128 * 1024
    assert off.limits.pages - on.limits.pages == pytest.approx(slots / page, abs=128)  # pools are rounded
    assert (on.limits.adapter_pieces, off.limits.adapter_slots) == (32, 0)
    with pytest.raises(ValueError, match="max_loras=64 does not fit: at max_lora_rank=512"):
        layout(74 * GB, enable_lora=True, max_loras=64, max_lora_rank=512)
