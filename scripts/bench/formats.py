"""Time steps with quantised weights or KV, beside the same steps in bfloat16."""

import gc
from argparse import ArgumentParser, Namespace

from jaxinfer import LLM
from jaxinfer.models.schemes import MADE_ON_LOADING
from scripts import workloads
from scripts.command import add_shape_flag, positive, report
from scripts.llms import STORED_FORMATS, add_options_flag, as_subject, load_for_batches

WEIGHT_FORMATS = *MADE_ON_LOADING, *STORED_FORMATS


def start(args: Namespace, name: str) -> LLM:
    model = Namespace(**vars(args), model=None, quantization=name if name in WEIGHT_FORMATS else None)
    batches, length = [*args.batches, args.prompts], args.context + args.steps + 2
    return load_for_batches(model, batches, length, kv_cache_dtype="fp8" if name == "fp8-kv" else "auto")


def timings(llm: LLM, args: Namespace) -> dict[str, float]:
    subject, repeats, context = as_subject(llm), args.repeats, args.context
    times = {
        f"decode {batch}x{context}": workloads.full_decode(subject, repeats, batch, context, args.steps)[0]
        for batch in args.batches
    }
    prefill = workloads.best_ms(subject, repeats, args.prompts, context, 1, temperature=1.0)
    return times | {f"prefill {args.prompts}x{context}": prefill}


def main(parser: ArgumentParser) -> None:
    add_shape_flag(parser)
    add_options_flag(parser)
    parser.add_argument("formats", nargs="+", choices=[*WEIGHT_FORMATS, "fp8-kv"])
    parser.add_argument("--batches", type=positive, nargs="+", default=[1, 16], help="of the decode steps")
    workloads.add_step_flags(parser)
    args = parser.parse_args()
    base = timings(start(args, "bfloat16"), args)
    for name in args.formats:
        gc.collect()  # so that two engines never share the device
        for workload, ms in timings(start(args, name), args).items():
            report(f"{workload}, {name}", ms=ms, base_ms=base[workload], times_as_fast=base[workload] / ms)
