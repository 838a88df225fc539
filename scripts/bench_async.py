"""Time the mixed workload offline, and then streamed by AsyncLLM to a client for each request."""

import argparse
import asyncio
import json
import random
import sys
import time

from standard import add_shape_flag
from workloads import benchmark_llm, prompt

from jaxinfer import LLM, AsyncLLM, SamplingParams
from jaxinfer.sampling_params import RequestOutputKind

Requests = list[tuple[list[int], SamplingParams]]
Answers = list[tuple[list[int], str]]


def report(run: str, **figures: float) -> None:
    print(json.dumps({"run": run} | {name: round(x, 3) for name, x in figures.items()}), flush=True)


def mixed(clients: int, shortest: int, longest: int, vocab_size: int) -> Requests:
    """With the default sizes, the lengths are those of bench.py."""
    sizes = random.Random(1)
    prompts = [[t % vocab_size for t in prompt(sizes.randint(shortest, longest))] for _ in range(clients)]
    common = {"temperature": 0.6, "ignore_eos": True, "output_kind": RequestOutputKind.DELTA}
    return [
        (ids, SamplingParams(max_tokens=sizes.randint(shortest, longest), seed=seed, **common))
        for seed, ids in enumerate(prompts)
    ]


def offline(llm: LLM, requests: Requests) -> tuple[Answers, float]:
    prompts, params = zip(*requests, strict=True)
    start = time.perf_counter()
    samples = [output.outputs[0] for output in llm.generate(prompts, params, use_tqdm=False)]
    rate = sum(len(sample.token_ids) for sample in samples) / (time.perf_counter() - start)
    report("offline", output_tokens_per_s=rate)
    return [(sample.token_ids, sample.text) for sample in samples], rate


async def streamed(engine: AsyncLLM, requests: Requests) -> tuple[Answers, float]:
    updates = 0

    async def client(ids: list[int], params: SamplingParams) -> tuple[list[int], str]:
        nonlocal updates
        token_ids, pieces = [], []
        async for output in engine.generate(ids, params):
            token_ids += output.outputs[0].token_ids
            pieces.append(output.outputs[0].text)
        updates += len(pieces)
        return token_ids, "".join(pieces)

    start, cpu_start = time.perf_counter(), time.thread_time()
    answers = await asyncio.gather(*(client(*request) for request in requests))
    seconds, cpu_seconds = time.perf_counter() - start, time.thread_time() - cpu_start
    tokens = sum(len(token_ids) for token_ids, _ in answers)
    report(
        "streamed",
        output_tokens_per_s=tokens / seconds,
        tokens_per_update=tokens / updates,  # above 1, the clients fell behind and got tokens in clumps
        event_loop_us_per_update=1e6 * cpu_seconds / updates,
    )
    return answers, tokens / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a real model, in place of a shape")
    add_shape_flag(parser)
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--lengths", type=int, nargs=2, default=(100, 1024), help="of prompts and outputs")
    parser.add_argument("--options", type=json.loads, default={}, help="the engine's, as JSON")
    args = parser.parse_args()
    llm = benchmark_llm(args.model, args.shape, **args.options)
    llm.warm_up()  # the workload passes through most buckets, and this compiles them side by side
    requests = mixed(args.clients, args.lengths[0], args.lengths[1], len(llm.get_tokenizer()))

    expected, offline_rate = offline(llm, requests)
    llm.reset_prefix_cache()
    answers, streamed_rate = asyncio.run(streamed(AsyncLLM.from_llm(llm), requests))
    report("streamed over offline", ratio=streamed_rate / offline_rate)
    if answers != expected:
        sys.exit("The streamed answers differ from the offline ones.")


if __name__ == "__main__":
    main()
