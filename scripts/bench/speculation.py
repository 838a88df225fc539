"""Time the first token and a step, with EAGLE and without.

Weights are random, so next to no draft is accepted, and `adaptive` is off, so drafting is always paid for.
Both sides of a comparison run on one loaded model, whose drafter is detached for the side without it.
"""

import json
import math
import random
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from jaxinfer import LLM, SamplingParams
from jaxinfer.instance.loop import Track
from jaxinfer.instance.stream import BlockingStream
from jaxinfer.llm import instance_of
from scripts.command import SHAPES, positive, report
from scripts.llms import Drafting, add_model_flags, finish_last_step, load, without_compiling

DRAFTERS = {
    "eagle": {"model": str(SHAPES / "eagle-llama-3.1-8b"), "num_speculative_tokens": 2},
    "eagle3": {"model": str(SHAPES / "eagle3-llama-3.1-8b"), "num_speculative_tokens": 3},
}
PARTS = ("lone", "step", "chat", "long")
DEFAULT_PARTS = ["eagle:lone", "eagle:step", "eagle:chat", "eagle:long", "eagle3:lone", "eagle3:step"]
AT_ONCE = 4
TEMPLATE_TOKENS = 35  # that a chat template adds, here all in front
# The first turns of MT-Bench (Zheng et al., lm-sys/FastChat), in tokens of SmolLM2's tokenizer.
QUESTION_TOKENS = (
    *(23, 48, 57, 40, 22, 30, 32, 31, 42, 96, 34, 55, 71, 90, 108, 60, 76, 41, 38, 53),
    *(38, 36, 22, 19, 213, 76, 23, 19, 52, 140, 35, 51, 69, 22, 76, 24, 20, 30, 70, 29),
    *(26, 17, 27, 197, 22, 29, 23, 41, 33, 18, 180, 203, 372, 215, 158, 256, 213, 350, 166, 343),
    *(24, 43, 40, 18, 55, 39, 62, 38, 31, 19, 28, 14, 26, 56, 21, 19, 12, 14, 12, 17),
)
Figures = dict[str, float]  # the first is the one whose ratio is reported
Workload = Callable[[], dict[str, Figures]]
Timeline = list[float]  # when a request was submitted, and when each of its tokens came


def closed_loop(llm: LLM, prompts: Sequence[list[int]], lengths: Sequence[int]) -> list[Timeline]:
    """Keeps AT_ONCE requests running. The loop's own thread submits the next, so it misses no step."""
    instance = instance_of(llm)
    params = (SamplingParams(temperature=0, ignore_eos=True, detokenize=False, max_tokens=n) for n in lengths)
    stream = BlockingStream(map(instance.intake.generation, prompts, params))
    waiting, timelines = iter([*stream.jobs.items()]), dict[Track, Timeline]()

    def observe(track: Track, now: float) -> None:
        timelines.setdefault(track, [track.arrived]).extend(
            [now] * (len(track.request.token_ids) - track.length)
        )
        if track.request.result.finish_reason:
            instance.submit(stream, dict(islice(waiting, 1)))

    instance.loop.observer = observe
    instance.submit(stream, dict(islice(waiting, AT_ONCE)))
    list(stream)
    instance.loop.observer = None  # or its cycle would keep the weights on the device
    finish_last_step(llm)
    return list(timelines.values())


def latencies(timelines: Sequence[Timeline]) -> Figures:
    first = [1e3 * (timeline[1] - timeline[0]) for timeline in timelines]
    gaps = 1e3 * np.concatenate([np.diff(timeline[1:]) for timeline in timelines])
    return {
        "first_token_ms": float(np.mean(first)),
        "median_first_token_ms": float(np.median(first)),
        "between_tokens_ms": float(gaps.mean()),
        "p99_between_tokens_ms": float(np.percentile(gaps, 99)),
    }


def break_even(cost: float, drafts: int) -> float:
    """The chance a, for each draft that is reached, at which 1 + a + ... + a^drafts tokens pay for a step."""
    chances = np.linspace(0, 1, 1001)
    return float(np.interp(cost, sum(chances**power for power in range(drafts + 1)), chances, right=math.nan))


class Bench:
    def __init__(self, llm: LLM, args: Namespace) -> None:
        self._llm, self._model, self._args = llm, instance_of(llm).description, args
        self._drafting, self._mode, self._rng = Drafting(llm), "always", random.Random(0)

    def compare(self, drafter: str, part: str) -> None:
        for workload in self._workloads(part):
            plain, drafting = self._measure(workload, "plain"), self._measure(workload, "always")
            for name, figures in drafting.items():
                main = next(iter(figures))
                line = {"ratio": figures[main] / plain[name][main]}
                if part == "step":
                    line["break_even"] = break_even(line["ratio"], self._model.drafts)
                report(name, drafter=drafter, **line, plain=plain[name], drafting=figures)

    def _workloads(self, part: str) -> list[Workload]:
        if part == "lone":
            return [partial(self._lone, length) for length in (64, 1024)]
        if part == "step":
            return [self._step]
        if part == "chat":
            self._rehearse(min(1024, *self._args.spans))
            return [self._chat]
        self._rehearse(max(self._args.spans))
        return [partial(self._long, span) for span in self._args.spans]

    def _measure(self, workload: Workload, mode: str) -> dict[str, Figures]:
        def run() -> dict[str, Figures]:
            self._mode, self._rng = mode, random.Random(0)  # every run has the same prompts
            return workload()

        results, before, after = without_compiling(self._llm, run)
        keys = "steps", "drafts", "accepted_tokens", "cached_tokens"
        counts = {key: getattr(after, key) - getattr(before, key) for key in keys}
        return {name: figures | counts for name, figures in results.items()}

    def _restart(self, **limits: Any) -> None:
        self._drafting.use(self._mode, self._drafting.new_engine(self._mode, **limits))

    def _rehearse(self, rows: int) -> None:
        """Compiles steps of up to this many rows, so that a long workload need not run twice."""
        for self._mode in ("plain", "always"):
            self._restart()
            for bucket in self._model.layout.prefill_buckets:
                if bucket < 2 * rows:
                    closed_loop(self._llm, [self._prompt(bucket)], [8])
            closed_loop(self._llm, [self._prompt(8) for _ in range(AT_ONCE)], range(10, 10 + 3 * AT_ONCE, 3))

    def _prompt(self, length: int) -> list[int]:
        return self._rng.choices(range(min(10000, self._model.config.vocab_size)), k=length)

    def _lone(self, length: int) -> dict[str, Figures]:
        self._restart()
        runs = (closed_loop(self._llm, [self._prompt(length)], [8])[0] for _ in range(self._args.repeats))
        first = 1e3 * float(np.median([run[1] - run[0] for run in runs]))
        return {f"alone, {length} tokens": {"first_token_ms": first}}

    def _step(self) -> dict[str, Figures]:
        self._restart()
        (timeline,) = closed_loop(self._llm, [self._prompt(1024)], [96])
        steps = np.unique(timeline[1:])[8:-12]  # the first and last few draft less
        return {"a step of one request, after 1024 tokens": {"step_ms": 1e3 * float(np.diff(steps).mean())}}

    def _chat(self) -> dict[str, Figures]:
        self._restart(step_rows=min(self._args.spans))
        template, mean = self._prompt(TEMPLATE_TOKENS), self._args.chat_tokens
        prompts = [template + self._prompt(length) for length in QUESTION_TOKENS]
        # With equal lengths the clients would keep in step, and no request would arrive while others draft.
        lengths = [self._rng.randint(mean - mean // 2, mean + mean // 2) for _ in prompts]
        return {
            f"MT-Bench, {run} run": latencies(closed_loop(self._llm, prompts, lengths))
            for run in ("first", "repeated")
        }

    def _long(self, span: int) -> dict[str, Figures]:
        half, count = self._args.long // 2, self._args.long_requests
        prefix = self._prompt(half)
        self._restart(step_rows=span)
        closed_loop(self._llm, [prefix], [1])
        timelines = closed_loop(self._llm, [prefix + self._prompt(half) for _ in range(count)], [50] * count)
        return {f"{self._args.long} tokens, half cached, spans of {span}": latencies(timelines)}


def main(parser: ArgumentParser) -> None:
    add = parser.add_argument
    choices = [f"{drafter}:{part}" for drafter in DRAFTERS for part in PARTS]
    add("--parts", nargs="+", choices=choices, default=DEFAULT_PARTS, help="default: %(default)s")
    add_model_flags(parser)
    add("--drafters", type=json.loads, default=DRAFTERS, help="JSON: the speculative_config of each name")
    add("--repeats", type=positive, default=9, help="a lone request's figure is the median of this many")
    add("--chat-tokens", type=positive, default=32, help="the mean length of an MT-Bench answer")
    add("--long", type=positive, default=32768, help="the length of a long prompt")
    add("--long-requests", type=positive, default=5)
    add("--spans", type=positive, nargs="+", default=[1024, 2048, 4096, 8192], help="rows in a step")
    args = parser.parse_args()
    # One pool size for all the engines, so that they share what programs they can.
    length = max(2048, args.long + 256)
    sizes = {"max_model_len": length, "block_size": 64, "num_gpu_blocks_override": length // 16}
    sizes |= {"max_num_seqs": AT_ONCE, "max_num_batched_tokens": max(args.spans)}
    for name in dict.fromkeys(part.split(":")[0] for part in args.parts):
        config = args.drafters[name] | {"method": name, "adaptive": False}
        bench = Bench(load(args, **sizes, speculative_config=config), args)
        for part in (part for part in PARTS if f"{name}:{part}" in args.parts):
            bench.compare(name, part)
        del bench
