"""Time computing a long prompt's KV against importing it from host memory, and print one JSON line.

Each figure is the best of a few runs. The two parts of an import, checks and upload, are also timed apart.
"""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial

import jax
from workloads import benchmark_llm, prompt, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="by default, Llama-3.1-8B's shape with random weights")
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    llm = benchmark_llm(args.model, max_model_len=args.tokens + 1)
    core, tokens = llm._core, prompt(args.tokens)

    def best_ms(work: Callable[[], object]) -> float:
        """Into an empty prefix cache, until the device is done."""
        times = []
        for _ in range(args.repeats):
            llm.reset_prefix_cache()
            start = time.perf_counter()
            work()
            llm._call(lambda: jax.block_until_ready(core.runner.caches))
            times.append(time.perf_counter() - start)
        return 1e3 * min(times)

    # The first export and import compile their programs.
    bundle = llm.export_kv(tokens)
    llm.reset_prefix_cache()
    cached = llm.import_kv(bundle)
    if llm.export_kv(tokens).digest != bundle.digest:
        raise SystemExit("The KV changed on its way through the pool.")

    figures = {
        "tokens": args.tokens,
        "imported_tokens": cached,
        "gigabytes": bundle.kv.nbytes / 1e9,
        "compute_ms": best_ms(partial(seconds, llm, [tokens], [1])),
        "import_ms": best_ms(partial(llm.import_kv, bundle)),
        "checks_ms": best_ms(bundle.verify),
        "upload_ms": best_ms(partial(llm._call, core.import_kv, bundle, None)),
        "compute_and_export_ms": best_ms(partial(llm.export_kv, tokens)),
    }
    figures["import_to_compute"] = figures["import_ms"] / figures["compute_ms"]
    print(json.dumps({name: round(x, 3) for name, x in figures.items()}))


if __name__ == "__main__":
    main()
