"""Each way of disturbing the traffic, with the evidence that the disturbance really occurred."""

import multiprocessing
import os
import random
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import psutil

from jaxinfer.kv_bundle import KVBundle
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.verify.parallelism import check_parallelism
from jaxinfer.verify.subject import Row, Subject, Trial
from jaxinfer.verify.traffic import (
    NEW_TOKENS,
    Results,
    Traffic,
    bits,
    first_difference,
    guessable_traffic,
)

# The drafter for a model that comes with none.
_NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "adaptive": False}
_NGRAM |= {"prompt_lookup_min": 1, "prompt_lookup_max": 3}


def _buckets(trial: Trial) -> str:
    return (
        "buckets of "
        + ", ".join(map(str, sorted({rows for _, rows in trial.stats.steps_by_bucket})))
        + " rows"
    )


def _alone(subject: Subject, traffic: Traffic, base: Trial) -> Row:
    trial = subject.run(traffic, seats=1)
    occurred = trial.stats.steps_by_bucket.keys() != base.stats.steps_by_bucket.keys()
    return Row("each request alone", occurred, _buckets(trial), base.difference(trial))


def _among_strangers(subject: Subject, traffic: Traffic, base: Trial) -> Row:
    rng, crowd = random.Random(1), Traffic([], [])
    for prompt, params in reversed(list(zip(*traffic, strict=True))):
        for _ in range(3):
            crowd.prompts.append([rng.randrange(subject.vocab_size) for _ in range(rng.randint(1, 20))])
            crowd.params.append(
                SamplingParams(top_p=0.8, max_tokens=rng.randint(1, NEW_TOKENS), ignore_eos=True)
            )
        crowd.prompts.append(prompt)
        crowd.params.append(params)
    trial = subject.run(crowd)
    occurred = trial.stats.steps_by_bucket.keys() != base.stats.steps_by_bucket.keys()
    difference = first_difference(base.results, trial.results[::-4])
    return Row("reversed, among other requests", occurred, _buckets(trial), difference)


def _small_chunks(subject: Subject, traffic: Traffic, base: Trial) -> Row:
    trial = subject.run(traffic, step_rows=min(53, max(1, subject.layout.limits.step_rows // 2)))
    evidence = f"{trial.stats.steps} steps instead of {base.stats.steps}"
    difference = base.difference(trial)
    return Row("small prefill chunks", trial.stats.steps > base.stats.steps, evidence, difference)


def _scored(subject: Subject, traffic: Traffic, base: Trial) -> Row:
    # Scoring reports each token's own logprob, and no rank.
    drawn: Results = [
        [(at, token, [(*own[:2], None)]) for at, token, (own, *_) in r[-NEW_TOKENS:]] for r in base.results
    ]
    subject.restart()
    steps = subject.llm.stats.steps
    scores = subject.llm.score(
        traffic.prompts, [[t for _, t, _ in r] for r in drawn], traffic.params, use_tqdm=False
    )
    steps = subject.llm.stats.steps - steps
    scored: Results = [
        [
            ("", token, [(token, bits(value), None)])
            for token, value in zip(s.token_ids, s.logprobs, strict=True)
        ]
        for s in scores
    ]
    evidence = f"{steps} steps instead of {base.stats.steps}"
    return Row(
        "scored in prefill, not decoded", steps < base.stats.steps, evidence, first_difference(drawn, scored)
    )


def _preempted(subject: Subject, traffic: Traffic, base: Trial) -> Row:
    limits = subject.layout.limits
    pages = sum(-(-len(prompt) // limits.page_size) for prompt in traffic.prompts)
    if limits.ranks > 1:
        # Ranks with room for the longest request might never fill. Copies of a short one crowd a small rank.
        copies = limits.ranks + 1
        traffic = Traffic(traffic.prompts[-1:] * copies, traffic.params[-1:] * copies)
        base = base._replace(results=base.results[-1:] * copies)
        pages = limits.ranks * -(-(len(traffic.prompts[0]) + NEW_TOKENS) // limits.page_size)
    for spare in range(4):  # with too few, the last request would wait instead of being preempted
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This call repeats a sampled prompt")
            trial = subject.run(traffic, pages=min(pages + spare, limits.pages))
        if trial.stats.preemptions:
            break
    count = trial.stats.preemptions
    return Row(
        "a pool that preempts",
        count > 0,
        f"{count} preemptions",
        base.difference(trial),
    )


def _cached(subject: Subject, traffic: Traffic, base: Trial) -> Row:
    subject.run(traffic, prefix_caching=True)
    trial = subject.generate(traffic)
    count = trial.stats.cached_tokens
    return Row(
        "a warm prefix cache",
        count > 0,
        f"{count} tokens cached",
        base.difference(trial),
    )


def _imported(subject: Subject, traffic: Traffic, base: Trial) -> Row:
    subject.restart()
    sent = [subject.llm.export_kv(prompt).to_bytes() for prompt in traffic.prompts]
    subject.restart(prefix_caching=True)
    for data in reversed(sent):  # so that each prompt gets other pages than it left
        subject.llm.import_kv(KVBundle.from_bytes(data))
    trial = subject.generate(traffic)
    count = trial.stats.cached_tokens - base.stats.cached_tokens
    difference = base.difference(trial)
    return Row("prompts' KV exported and imported", count > 0, f"{count} imported tokens used", difference)


def _sharing(subject: Subject, traffic: Traffic) -> Row:
    name, longest, limits = (
        "prefixes read once for several requests",
        traffic.prompts[0],
        subject.layout.limits,
    )
    if not subject.layout.shares_prefixes:
        return Row(name, None, "it takes the Hopper backend, one context rank, and no disable_cascade_attn")
    if len(longest) < 1000 or limits.seats < 12:
        return Row(name, None, "it takes a max_model_len of 1025 and a max_num_seqs of 12")
    prompts = [longest, longest[:700] + longest[:699:-1]] * 6  # two tasks under one system prompt
    crowd = Traffic(prompts, [replace(traffic.params[-1], seed=seed) for seed in range(len(prompts))])
    apart, together = (subject.run(crowd, prefix_caching=caching) for caching in (False, True))
    saved = together.stats.shared_key_reads
    occurred = saved > apart.stats.shared_key_reads
    return Row(name, occurred, f"{saved} keys not read again", apart.difference(together))


SCHEDULES: tuple[Callable[[Subject, Traffic, Trial], Row], ...] = (
    _alone,
    _among_strangers,
    _small_chunks,
    _scored,
    _preempted,
    _cached,
    _imported,
)


def _in_new_process(model: str, options: dict[str, Any]) -> tuple[Trial, str]:
    process = psutil.Process()
    if hasattr(process, "cpu_affinity"):
        process.cpu_affinity(process.cpu_affinity()[::2])
    settings = {
        "jax_enable_x64": True,
        "jax_default_prng_impl": "rbg",
        "jax_default_matmul_precision": "bfloat16",
    }
    for name, value in settings.items():
        jax.config.update(name, value)
    os.environ["JAXINFER_CACHE_DIR"] = ""
    subject = Subject(model, options)
    trial = subject.run(subject.traffic())
    return trial, f"pid {process.pid}, {subject.llm.stats.compilations} programs compiled"


def _speculation(first: Trial, second: Trial) -> Row:
    """One of the two trials had a drafter."""
    drafted = first.stats.drafted_tokens + second.stats.drafted_tokens
    accepted = first.stats.accepted_tokens + second.stats.accepted_tokens
    return Row(
        "speculation switched off" if first.stats.drafted_tokens else "speculation switched on",
        0 < accepted < drafted,
        f"{accepted} drafts accepted, {drafted - accepted} rejected",
        first.difference(second),
    )


def check_contract(model: str, options: dict[str, Any]) -> Iterator[Row]:
    """Only one engine is loaded at a time."""
    if drafter := options.get("speculative_config"):
        # An adaptive drafter might sit the whole check out.
        options = options | {"speculative_config": {**drafter, "adaptive": False}}

    # First, while this process holds none of the device's memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        theirs, evidence = child.submit(_in_new_process, model, options).result()

    subject = Subject(model, options)
    traffic, layout, kv_heads = subject.traffic(), subject.layout, subject.config.num_kv_heads
    base = subject.run(traffic)
    name = "a new process, fewer cores, no compile cache, other JAX settings"
    yield Row(name, True, evidence, base.difference(theirs))
    for disturb in SCHEDULES:
        yield disturb(subject, traffic, base)
    yield _sharing(subject, traffic)

    guessable = guessable_traffic(subject.vocab_size, min(3, layout.max_logprobs))
    mixed = Traffic(traffic.prompts + guessable.prompts, traffic.params + guessable.params)
    as_given = subject.run(mixed)
    del subject
    subject = Subject(model, options | {"speculative_config": None if drafter else _NGRAM})
    # With few requests at once, the drafts fit in buckets that are compiled already.
    yield _speculation(as_given, subject.run(mixed, seats=min(4, layout.limits.seats)))

    del subject
    block_size, length = 32 if layout.limits.page_size == 16 else 16, len(traffic.prompts[0]) + NEW_TOKENS
    small = options | {
        "block_size": block_size,
        "max_model_len": length,
        "max_num_seqs": 3,
        "max_num_batched_tokens": 64,
        "num_gpu_blocks_override": 2 * length // block_size,
    }
    subject = Subject(model, small)
    difference = base.difference(subject.run(traffic, overlap=False))
    evidence = f"block_size {layout.limits.page_size} became {subject.layout.limits.page_size}"
    name = "another block_size, pool, max_model_len and max_num_seqs, no overlap"
    yield Row(name, subject.layout != layout, evidence, difference)

    del subject
    yield from check_parallelism(model, small, kv_heads, traffic, base)
