"""Run the standard workloads through the public API, and print one JSON line for each."""

import argparse
import time
from functools import partial

from standard import add_workload_flags, best_ms, prefill_and_decode, prompt, report, report_workloads
from workloads import as_engine, benchmark_llm

from jaxinfer import LLM


def features(llm: LLM, repeats: int) -> None:
    engine = as_engine(llm)
    sampled = partial(prefill_and_decode, engine, repeats, 64, 1024, temperature=0.8)
    report("64 x 1024, temperature", **sampled())
    penalties = {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.2}
    report("64 x 1024, temperature, top-p and penalties", **sampled(top_p=0.9, **penalties))
    report("1 x 32768, prompt logprobs", prefill_ms=best_ms(engine, repeats, 1, 32768, 1, prompt_logprobs=1))
    times = []
    for tokens in (prompt(32768) for _ in range(repeats)):
        start = time.perf_counter()
        llm.score(tokens[:1], tokens[1:], use_tqdm=False)
        times.append(time.perf_counter() - start)
    report("1 x 32768, score", prefill_ms=1e3 * min(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a real model, in place of a shape")
    add_workload_flags(parser)
    parser.add_argument("--features", action="store_true", help="also time sampling options and scoring")
    parser.add_argument("--quantization", choices=["int8", "fp8"])
    args = parser.parse_args()
    llm = benchmark_llm(args.model, args.shape, quantization=args.quantization)
    llm.warm_up()
    report_workloads(as_engine(llm), args)
    if args.features:
        features(llm, args.repeats)


if __name__ == "__main__":
    main()
