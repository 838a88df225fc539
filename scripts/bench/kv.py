"""Time computing a long prompt's KV against importing it from host memory, and the parts of an import."""

from argparse import ArgumentParser
from collections.abc import Callable
from functools import partial

import jax

from jaxinfer.instance.kv_transfer import import_bundle
from jaxinfer.llm import instance_of
from scripts.command import positive, report
from scripts.llms import add_model_flags, as_subject, load
from scripts.workloads import prompt, seconds, timed


def main(parser: ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument("--tokens", type=positive, default=32768)
    args = parser.parse_args()
    llm, tokens = load(args, skip_tokenizer_init=True, max_model_len=args.tokens + 1), prompt(args.tokens)
    instance = instance_of(llm)

    def best(name: str, work: Callable[[], object], runs: int) -> float:
        """From an empty prefix cache, until the device is done. A first run may compile."""
        times, wait = [], partial(instance.worker.call, lambda: jax.block_until_ready(instance.runner.caches))
        for _ in range(runs):
            llm.reset_prefix_cache()
            times.append(1e3 * (timed(work)[1] + timed(wait)[1]))
        report(name, best_ms=min(times), runs_ms=times)
        return min(times)

    def upload() -> None:
        import_bundle(bundle, None, instance.loop.engine.scheduler, instance.runner.kv_pages())

    computing, bundles = best("computing", partial(seconds, as_subject(llm), [tokens], [1]), runs=3), []
    best("computing and exporting", lambda: bundles.append(llm.export_kv(tokens)), runs=1)
    (bundle,) = bundles
    importing = best("importing", partial(llm.import_kv, bundle), runs=4)
    report("importing over computing", ratio=importing / computing, kv_gb=bundle.nbytes / 1e9)
    best("an import's checks", bundle.verify, runs=2)
    best("an import's upload", partial(instance.worker.call, upload), runs=2)
