"""Each way of disturbing the traffic, with the evidence that the disturbance really occurred."""

import multiprocessing
import os
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import psutil

from jaxinfer.engine.stats import Stats
from jaxinfer.llm import LLM
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.verify.traffic import (
    NEW_TOKENS,
    Results,
    Traffic,
    bits,
    first_difference,
    make_traffic,
    results_of,
)


class Row(NamedTuple):
    disturbance: str
    occurred: bool
    evidence: str
    difference: str | None


class Trial(NamedTuple):
    results: Results
    stats: Stats  # of this trial alone


class Subject:
    """An engine whose scheduler can be given tighter limits, which needs no loading and no compiling."""

    def __init__(self, model: str, options: dict[str, Any]) -> None:
        self.llm = LLM(model, **options)
        self._core = self.llm._core
        self.layout, self.vocab_size = self._core.layout, self._core.config.vocab_size

    def traffic(self) -> Traffic:
        return make_traffic(self.vocab_size, self.layout.max_length, min(3, self.layout.max_logprobs))

    def restart(self, *, overlap: bool = True, **limits: Any) -> None:
        self._core.restart(replace(self.layout.limits, **limits))
        self._core.engine.overlap = overlap

    def generate(self, traffic: Traffic) -> Trial:
        before = self.llm.stats
        results = results_of(self.llm.generate(*traffic, use_tqdm=False))
        counts = {name: value - getattr(before, name) for name, value in vars(self.llm.stats).items()}
        return Trial(results, Stats(**counts))

    def run(self, traffic: Traffic, **settings: Any) -> Trial:
        self.restart(**settings)
        return self.generate(traffic)


def _buckets(trial: Trial) -> str:
    return (
        "buckets of "
        + ", ".join(map(str, sorted({rows for _, rows in trial.stats.steps_by_bucket})))
        + " rows"
    )


def _alone(subject: Subject, traffic: Traffic, base: Trial) -> Row:
    trial = subject.run(traffic, seats=1)
    occurred = trial.stats.steps_by_bucket.keys() != base.stats.steps_by_bucket.keys()
    return Row("each request alone", occurred, _buckets(trial), first_difference(base.results, trial.results))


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
    difference = first_difference(base.results, trial.results)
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
    prompt_pages = sum(-(-len(prompt) // limits.page_size) for prompt in traffic.prompts)
    for spare in range(4):  # with too few, the last request would wait instead of being preempted
        trial = subject.run(traffic, pages=min(prompt_pages + spare, limits.pages))
        if trial.stats.preemptions:
            break
    count = trial.stats.preemptions
    return Row(
        "a pool that preempts",
        count > 0,
        f"{count} preemptions",
        first_difference(base.results, trial.results),
    )


def _cached(subject: Subject, traffic: Traffic, base: Trial) -> Row:
    subject.run(traffic, prefix_caching=True)
    trial = subject.generate(traffic)
    count = trial.stats.cached_tokens
    return Row(
        "a warm prefix cache",
        count > 0,
        f"{count} tokens cached",
        first_difference(base.results, trial.results),
    )


SCHEDULES: tuple[Callable[[Subject, Traffic, Trial], Row], ...] = (
    _alone,
    _among_strangers,
    _small_chunks,
    _scored,
    _preempted,
    _cached,
)


def _in_new_process(model: str, options: dict[str, Any]) -> tuple[str, Results, str]:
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
    results = subject.run(subject.traffic()).results
    return (
        subject.llm.fingerprint,
        results,
        f"pid {process.pid}, {subject.llm.stats.compilations} programs compiled",
    )


def check_contract(model: str, options: dict[str, Any]) -> Iterator[Row]:
    # First, while this process holds none of the device's memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        their_fingerprint, their_results, evidence = child.submit(_in_new_process, model, options).result()

    subject = Subject(model, options)
    fingerprint, traffic, layout = subject.llm.fingerprint, subject.traffic(), subject.layout
    base = subject.run(traffic)

    def compared(other_fingerprint: str, results: Results) -> str | None:
        if other_fingerprint != fingerprint:
            return f"the fingerprint {fingerprint} became {other_fingerprint}"
        return first_difference(base.results, results)

    name = "a new process, fewer cores, no compile cache, other JAX settings"
    yield Row(name, True, evidence, compared(their_fingerprint, their_results))
    for disturb in SCHEDULES:
        yield disturb(subject, traffic, base)

    del subject
    block_size, length = 32 if layout.limits.page_size == 16 else 16, len(traffic.prompts[0]) + NEW_TOKENS
    sizes = {
        "block_size": block_size,
        "max_model_len": length,
        "max_num_seqs": 3,
        "max_num_batched_tokens": 64,
    }
    subject = Subject(model, options | sizes | {"num_gpu_blocks_override": 2 * length // block_size})
    results = subject.run(traffic, overlap=False).results
    evidence = f"block_size {layout.limits.page_size} became {subject.layout.limits.page_size}"
    name = "another block_size, pool, max_model_len and max_num_seqs, no overlap"
    yield Row(name, subject.layout != layout, evidence, compared(subject.llm.fingerprint, results))
