"""Time computing a long prompt's KV against importing it from host memory, and the parts of an import."""

import argparse
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
from standard import SHAPES, add_shape_flag
from workloads import prompt, seconds

from jaxinfer import LLM
from jaxinfer.kv_bundle import BLOCK, bits_of
from jaxinfer.runtime.kv_pages import SLICE


def send_to_device(kv: np.ndarray, threads: int) -> None:
    """The bus alone: the slices of an import, each dropped when it has arrived."""

    def send(start: int) -> None:
        jax.device_put(bits_of(kv[start : start + SLICE // BLOCK])).block_until_ready()

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(send, range(0, len(kv), SLICE // BLOCK)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a folder with a config.json, in place of a shape")
    add_shape_flag(parser)
    parser.add_argument("--tokens", type=int, default=32768)
    args = parser.parse_args()
    llm = LLM(
        args.model or SHAPES[args.shape],
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=args.tokens + 1,
    )
    core, tokens = llm._core, prompt(args.tokens)

    def best(name: str, work: Callable[[], object], runs: int = 3) -> float:
        """From an empty prefix cache, until the device is done."""
        times = []
        for _ in range(runs):
            llm.reset_prefix_cache()
            start = time.perf_counter()
            work()
            llm._call(lambda: jax.block_until_ready(core.runner.caches))
            times.append(time.perf_counter() - start)
        print(f"{name}: {1e3 * min(times):.0f} ms ({', '.join(f'{1e3 * t:.0f}' for t in times)})", flush=True)
        return min(times)

    computing = best("computing; the first run compiles", partial(seconds, llm, [tokens], [1]))
    bundles = []
    best("computing and exporting", lambda: bundles.append(llm.export_kv(tokens)), runs=1)
    (bundle,) = bundles
    print(f"{args.tokens} tokens have {bundle.kv.nbytes / 1e9:.2f} GB of KV", flush=True)

    importing = best("importing; the first run compiles", partial(llm.import_kv, bundle), runs=4)
    print(f"importing takes {importing / computing:.2f} of the time of computing", flush=True)
    best("  its checks", bundle.verify, runs=2)
    best("  its upload into pages", partial(llm._call, core.import_kv, bundle, None), runs=2)
    for threads in (6, 12):
        best(f"  the bus alone, from {threads} threads", partial(send_to_device, bundle.kv, threads), runs=2)


if __name__ == "__main__":
    main()
