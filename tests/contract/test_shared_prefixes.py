"""Requests that read a common prefix together: the count on a fake device, and the bits on Hopper."""

import json
from types import SimpleNamespace

import pytest

from jaxinfer.engine.engine import Engine
from jaxinfer.engine.limits import Limits
from jaxinfer.engine.speculation import Speculation
from jaxinfer.engine.stats import Stats
from jaxinfer.generate import main
from jaxinfer.models.config import ModelConfig
from jaxinfer.options.engine import EngineOptions
from jaxinfer.options.flags import Parser, add_engine_flags, engine_options
from jaxinfer.runtime.layout import Bucket
from jaxinfer.runtime.shared_prefixes import SharedPrefixes
from pallas_kernels.hopper import Hopper
from pallas_kernels.mosaic.shared_plan import SharedSizes
from tests.engine.test_scheduler import FakeDevice, plain_request
from tests.support.helpers import bits, generate, params, random_ids, small_llm
from tests.support.tiny import SHAPE, save_model

pytestmark = pytest.mark.gpu_sharing

NEW_TOKENS, FLAG = 10, "--disable-cascade-attn"
SYSTEM = random_ids(0, 700)
TASKS = [SYSTEM + random_ids(i + 1, 200) for i in range(3)]
# Prompts, samples of each, and the keys that a decode step of them all does not read again.
CASES = {
    "one prompt": ([random_ids(0, 400)], 16, 15 * 384),
    "nested": (TASKS, 5, 14 * 512 + 3 * 4 * 384),
}
ROOMY = {"max_num_batched_tokens": 2048, "num_gpu_blocks_override": 512}


class SharingDevice(FakeDevice):
    """Plans as a Hopper GPU does, and checks each plan against what is really in the seats."""

    def __init__(self, limits, stats):
        super().__init__(limits)
        build = SimpleNamespace(backend=Hopper(132), shards=1)
        model = SimpleNamespace(config=ModelConfig.from_hf({"model_type": "llama"} | SHAPE), build=build)
        layout, programs = (
            SimpleNamespace(limits=limits, table_length=2048, span_capacity=lambda _: 64),
            SimpleNamespace(upload=lambda x: x),
        )
        self.prefixes = SharedPrefixes(programs, model, layout, stats)
        self.sizes, self.riding = SharedSizes(64, self.prefixes._heads[0], 2048, 132), 0

    def launch(self, step):
        plans = self.prefixes.variant_for(step, Bucket(64, step.decodes == len(step.spans)))[1]
        seats = [span.request.progress.seat for span in step.spans[: step.decodes]]
        admitted = {span.request.progress.seat: span.position for span in step.admitted}
        positions = [admitted[seat] if seat in admitted else self.seats[seat][0] for seat in seats]
        launched = super().launch(step)
        for plan in map(self.sizes.unpack, plans.values()):
            self.riding += plan.lanes[-1] and step.decodes < len(step.spans)
            for (_, end, *_), members in zip(plan.items[: plan.lanes[-1]], plan.members, strict=False):
                assert all(end <= positions[row] for row in members)
                assert len({tuple(self.seats[seats[row]][2][0][: end // 16]) for row in members}) == 1
        return launched


def run_fake(prompts, lengths, limits, speculation=None):
    stats = Stats()
    device = SharingDevice(limits, stats)
    engine = Engine(device, limits, stats, speculation)
    pairs = zip(prompts, lengths, strict=True)
    engine.add(plain_request(ids, n) for ids, n in pairs)
    while engine.unfinished:
        engine.step()
    return stats, device


@pytest.mark.parametrize("case", CASES)
def test_the_count_of_keys_that_were_not_read_again(case):
    prompts, samples, each_step = CASES[case]
    prompts = [ids for ids in prompts for _ in range(samples)]
    stats, _ = run_fake(prompts, [NEW_TOKENS] * len(prompts), Limits(16, 2048, 512, 16, 8))
    assert stats.shared_key_reads == (NEW_TOKENS - 1) * each_step


def test_a_few_short_repeats_are_left_to_the_cache():
    stats, _ = run_fake([random_ids(0, 400)] * 3, [NEW_TOKENS] * 3, Limits(16, 2048, 512, 16, 8))
    assert stats.cached_tokens > 0 == stats.shared_key_reads


@pytest.mark.parametrize("drafts", [0, 3])
def test_plans_follow_requests_that_come_go_and_are_preempted(drafts, monkeypatch):
    monkeypatch.setattr("jaxinfer.runtime.shared_prefixes.LEAST_SAVED_KEYS", 1)
    prompts = [TASKS[i % 3][400 : 750 + i % 4 * 2] for i in range(10)]
    speculation = Speculation(drafts, 64, 16, None, lags=False) if drafts else None
    stats, device = run_fake(prompts, range(12, 52, 4), Limits(5, 128, 36, 16, 8), speculation)
    assert stats.shared_key_reads and stats.preemptions and device.riding
    assert (0 < stats.accepted_tokens < stats.drafted_tokens) == bool(drafts)


@pytest.mark.parametrize(
    ("words", "off"), [([], False), ([FLAG], True), ([FLAG, "true"], True), ([f"{FLAG}=False"], False)]
)
def test_the_flag_takes_a_value_or_none(words, off):
    add_engine_flags(parser := Parser())
    assert EngineOptions.parse(engine_options(parser.parse_args(words))).disable_cascade_attn is off


@pytest.mark.hopper
@pytest.mark.parametrize("case", CASES)
def test_sharing_saves_the_expected_reads_and_moves_no_bit(tiny_model, case):
    prompts, samples, each_step = CASES[case]
    sampling = params(temperature=1, seed=1, n=samples, max_tokens=NEW_TOKENS)
    on, off = (small_llm(tiny_model, disable_cascade_attn=off, **ROOMY) for off in (False, True))
    assert bits(generate(on, prompts, sampling)) == bits(generate(off, prompts, sampling))
    assert (on.stats.shared_key_reads, off.stats.shared_key_reads) == ((NEW_TOKENS - 1) * each_step, 0)


@pytest.mark.hopper
def test_a_batch_file_gets_the_same_bytes(tiny_model, tmp_path):
    source = tmp_path / "in.jsonl"
    source.write_text("".join(json.dumps({"prompt_token_ids": ids, "n": 16}) + "\n" for ids in TASKS))
    flags = ["--model", tiny_model, "--input", str(source), "--max-model-len=1280", "--block-size=16"]
    flags += ["--num-gpu-blocks-override=512", "--max-tokens=20", "--temperature=1", "--logprobs=1"]
    assert main([*flags, "--output", str(tmp_path / "on.jsonl")]) == 0
    assert main([*flags, "--output", str(tmp_path / "off.jsonl"), FLAG]) == 0
    assert (tmp_path / "on.jsonl").read_bytes() == (tmp_path / "off.jsonl").read_bytes()


@pytest.mark.hopper
@pytest.mark.parametrize("feature", ["drafts", "windows"])
def test_with_rows_that_ride_in_prefill_steps_and(feature, tiny_model, tmp_path):
    model, options = tiny_model, {"max_num_batched_tokens": 64}
    if feature == "drafts":
        drafter = {
            "method": "ngram",
            "num_speculative_tokens": 3,
            "prompt_lookup_min": 1,
            "prompt_lookup_max": 2,
        }
        options["speculative_config"] = drafter | {"adaptive": False}
    else:
        windows = {"sliding_window": 300, "layer_types": ["sliding_attention", "full_attention"]}
        model = save_model(tmp_path, model_type="qwen3", use_sliding_window=True, **windows)
    prompts = [TASKS[i % 3] + random_ids(i, 3 * i) for i in range(24)]
    sampling = [
        params(temperature=1, seed=i, max_tokens=40 + 9 * i, allowed_token_ids=[1, 2]) for i in range(24)
    ]
    on = small_llm(model, **options)
    off = small_llm(model, max_num_batched_tokens=64, disable_cascade_attn=True)
    assert bits(generate(on, prompts, sampling)) == bits(generate(off, prompts, sampling))
    assert on.stats.shared_key_reads > 0 and (on.stats.accepted_tokens > 0) == (feature == "drafts")


@pytest.mark.hopper
def test_the_last_pages_of_a_layer_with_more_than_two_billion_elements(tiny_model, llm):
    sampling = params(temperature=1, seed=1, n=8, max_tokens=40)
    huge = small_llm(tiny_model, num_gpu_blocks_override=2**19 + 256)
    cache, pool = huge._instance.runner.caches[0], huge._instance.loop.engine.scheduler.pool
    assert [pool.take(0) for _ in range(2**19)] and cache.size // len(cache) * min(pool.free) >= 2**31
    assert bits(generate(huge, TASKS, sampling)) == bits(generate(llm, TASKS, sampling))
    assert huge.stats.shared_key_reads > 0
    bundle = llm.export_kv(random_ids(9, 1200))
    assert huge.import_kv(bundle) > 0
    assert huge.export_kv(random_ids(9, 1200)).digest == bundle.digest
