"""Time the standard workloads through the public API, and print one JSON line for each."""

import argparse
import json
import random
import time
from functools import partial
from typing import Any

from workloads import benchmark_llm, prompt, seconds

from jaxinfer import LLM

DECODE_STEPS = 256
BATCHES = [(1, 1024), (16, 1024), (64, 1024), (256, 1024), (1, 32768)]


def report(workload: str, **figures: float) -> None:
    print(json.dumps({"workload": workload} | {name: round(x, 2) for name, x in figures.items()}), flush=True)


def best_ms(llm: LLM, repeats: int, batch: int, context: int, new_tokens: int, **sampling: Any) -> float:
    runs = ([prompt(context) for _ in range(batch)] for _ in range(repeats))
    return 1e3 * min(seconds(llm, prompts, [new_tokens] * batch, **sampling) for prompts in runs)


def prefill_and_decode(llm: LLM, repeats: int, batch: int, context: int, **sampling: Any) -> dict[str, float]:
    prefill, whole = (best_ms(llm, repeats, batch, context, n, **sampling) for n in (1, 1 + DECODE_STEPS))
    return {"prefill_ms": prefill, "decode_step_ms": (whole - prefill) / DECODE_STEPS}


def standard(llm: LLM, repeats: int) -> None:
    for batch, context in BATCHES:
        report(f"{batch} x {context}", **prefill_and_decode(llm, repeats, batch, context))

    sizes = random.Random(1)
    prompts = [prompt(sizes.randint(100, 1024)) for _ in range(256)]
    lengths = [sizes.randint(100, 1024) for _ in range(256)]
    report("mixed", output_tokens_per_s=sum(lengths) / seconds(llm, prompts, lengths, temperature=0.6))

    prefix = prompt(16384)
    seconds(llm, [prefix], [1])
    prompts = [prefix + prompt(16384) for _ in range(4)]
    report("shared prefix", requests_per_s=4 / seconds(llm, prompts, [50] * 4))


def features(llm: LLM, repeats: int) -> None:
    sampled = partial(prefill_and_decode, llm, repeats, 64, 1024, temperature=0.8)
    report("64 x 1024, temperature", **sampled())
    penalties = {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.2}
    report("64 x 1024, temperature, top-p and penalties", **sampled(top_p=0.9, **penalties))
    report("1 x 32768, prompt logprobs", prefill_ms=best_ms(llm, repeats, 1, 32768, 1, prompt_logprobs=1))
    times = []
    for tokens in (prompt(32768) for _ in range(repeats)):
        start = time.perf_counter()
        llm.score(tokens[:1], tokens[1:], use_tqdm=False)
        times.append(time.perf_counter() - start)
    report("1 x 32768, score", prefill_ms=1e3 * min(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="default: Llama-3.1-8B's shape, with random weights")
    parser.add_argument("--repeats", type=int, default=3, help="a batch's figure is the best of this many")
    parser.add_argument("--features", action="store_true", help="also time sampling options and scoring")
    parser.add_argument("--quantization", choices=["int8", "fp8"])
    args = parser.parse_args()
    llm = benchmark_llm(args.model, quantization=args.quantization)
    llm.warm_up()
    standard(llm, args.repeats)
    if args.features:
        features(llm, args.repeats)


if __name__ == "__main__":
    main()
