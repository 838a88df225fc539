"""Time to first token and the cost of a step, with EAGLE and without: one JSON line for each workload.

Weights are random, so next to no draft is accepted, and `adaptive` is off, so drafting is always paid for.
Both sides of a comparison run on one loaded model, whose drafter is detached for the side without it.
"""

import argparse
import json
import math
import random
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from standard import add_shape_flag
from workloads import benchmark_llm

from jaxinfer import LLM, SamplingParams
from jaxinfer.engine.engine import Engine
from jaxinfer.instance.jobs import Job

SHAPES = Path(__file__).with_name("shapes")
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


@dataclass
class Timeline:
    job: Job
    submitted: float
    arrivals: list[float] = field(default_factory=list)  # of each token


def closed_loop(
    llm: LLM, prompts: Sequence[list[int]], lengths: Sequence[int], at_once: int = AT_ONCE
) -> list[Timeline]:
    """Submits a new request as soon as one finishes, as that many clients would."""
    client = llm._client
    waiting = deque(
        client.core.intake.generation(prompt, SamplingParams(temperature=0, ignore_eos=True, max_tokens=n))
        for prompt, n in zip(prompts, lengths, strict=True)
    )
    timelines: list[Timeline] = []
    running: list[Timeline] = []
    while waiting or running:
        while waiting and len(running) < at_once:
            running.append(Timeline(waiting.popleft(), time.perf_counter()))
            timelines.append(running[-1])
            client.submit([running[-1].job])
        client.step()
        now = time.perf_counter()
        for timeline in running:
            (request,) = timeline.job.samples
            new = len(request.token_ids) - request.prompt_length - len(timeline.arrivals)
            timeline.arrivals += [now] * new
        running = [timeline for timeline in running if not timeline.job.finished]
    client.step()  # waits for a step that was launched past the end
    return timelines


def latencies(timelines: Sequence[Timeline]) -> Figures:
    first = [1e3 * (timeline.arrivals[0] - timeline.submitted) for timeline in timelines]
    gaps = 1e3 * np.concatenate([np.diff(timeline.arrivals) for timeline in timelines])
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
    def __init__(self, llm: LLM, args: argparse.Namespace) -> None:
        self._llm, self._core, self._args = llm, llm._core, args
        self._drafter, self._drafts = self._core.runner.drafter, True
        self._rng = random.Random(0)

    def compare(self, part: str) -> Iterator[dict[str, Any]]:
        for workload in self._workloads(part):
            plain, drafting = self._measure(workload, False), self._measure(workload, True)
            for name, figures in drafting.items():
                main = next(iter(figures))
                line: dict[str, Any] = {
                    "workload": name,
                    "ratio": round(figures[main] / plain[name][main], 3),
                }
                if part == "step" and self._core.speculation:
                    line["break_even"] = round(break_even(line["ratio"], self._core.speculation.drafts), 3)
                yield line | {"without": plain[name], "with": figures}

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

    def _measure(self, workload: Workload, drafts: bool) -> dict[str, Figures]:
        """A run during which anything compiled does not count. Every run has the same prompts."""
        self._drafts = drafts
        while True:
            self._rng, before = random.Random(0), self._llm.stats
            results, after = workload(), self._llm.stats
            if after.compilations == before.compilations:
                break
        keys = "steps", "drafts", "accepted_tokens", "cached_tokens"
        counts = {key: getattr(after, key) - getattr(before, key) for key in keys}
        return {
            name: {key: round(value, 3) for key, value in figures.items()} | counts
            for name, figures in results.items()
        }

    def _restart(self, **limits: Any) -> None:
        """An empty cache, and limits that need no loading or compiling."""
        core = self._core
        core.runner.drafter = self._drafter if self._drafts else None
        speculation = core.speculation if self._drafts else None
        core.engine = Engine(core.runner, replace(core.layout.limits, **limits), core.stats, speculation)

    def _rehearse(self, rows: int) -> None:
        """Compiles steps of up to this many rows, so that a long workload need not run twice."""
        for self._drafts in (False, True):
            self._restart()
            for bucket in self._core.layout.prefill_buckets:
                if bucket < 2 * rows:
                    closed_loop(self._llm, [self._prompt(bucket)], [8])
            closed_loop(self._llm, [self._prompt(8) for _ in range(AT_ONCE)], range(10, 10 + 3 * AT_ONCE, 3))

    def _prompt(self, length: int) -> list[int]:
        return self._rng.choices(range(min(10000, self._core.config.vocab_size)), k=length)

    def _lone(self, length: int) -> dict[str, Figures]:
        self._restart()
        runs = (closed_loop(self._llm, [self._prompt(length)], [8])[0] for _ in range(self._args.repeats))
        first = 1e3 * float(np.median([run.arrivals[0] - run.submitted for run in runs]))
        return {f"alone, {length} tokens": {"first_token_ms": first}}

    def _step(self) -> dict[str, Figures]:
        self._restart()
        (timeline,) = closed_loop(self._llm, [self._prompt(1024)], [96])
        steps = np.unique(timeline.arrivals)[8:-12]  # the first and last few draft less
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


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    choices = [f"{drafter}:{part}" for drafter in DRAFTERS for part in PARTS]
    add("--parts", nargs="+", choices=choices, default=DEFAULT_PARTS, help="default: %(default)s")
    add("--model", help="a real model, in place of a shape")
    add_shape_flag(parser)
    add("--drafters", type=json.loads, default=DRAFTERS, help="JSON: the speculative_config of each name")
    add("--options", type=json.loads, default={}, help="JSON: options for every engine")
    add("--repeats", type=int, default=9, help="a lone request's figure is the median of this many")
    add("--chat-tokens", type=int, default=32, help="the mean length of an MT-Bench answer")
    add("--long", type=int, default=32768, help="the length of a long prompt")
    add("--long-requests", type=int, default=5)
    add("--chunks", type=int, nargs="+", default=[1024, 2048, 4096, 8192], help="for the long prompts")
    return parser.parse_args()


def main() -> None:
    args, start = parse_args(), time.perf_counter()
    # One pool size for all the engines, so that they share what programs they can.
    length = max(2048, args.long + 256)
    sizes = {"max_model_len": length, "block_size": 64, "num_gpu_blocks_override": length // 16}
    sizes |= {"max_num_seqs": AT_ONCE, "max_num_batched_tokens": max(args.spans)}
    for name in dict.fromkeys(part.split(":")[0] for part in args.parts):
        config = args.drafters[name] | {"method": name, "adaptive": False}
        bench = Bench(
            benchmark_llm(args.model, args.shape, **sizes | args.options, speculative_config=config), args
        )
        for part in (part for part in PARTS if f"{name}:{part}" in args.parts):
            for line in bench.compare(part):
                elapsed = round(time.perf_counter() - start)
                print(json.dumps({"drafter": name} | line | {"elapsed_s": elapsed}), flush=True)
        del bench


if __name__ == "__main__":
    main()
