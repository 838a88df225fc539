"""Time steps with quantised weights or KV, beside the same steps in bfloat16."""

import gc
from argparse import ArgumentParser, Namespace

from jaxinfer.models.schemes import MADE_ON_LOADING
from scripts import workloads
from scripts.command import add_shape_flag, positive, report
from scripts.llms import STORED_FORMATS, add_options_flag, as_subject, load_for_batches

WEIGHT_FORMATS = *MADE_ON_LOADING, *STORED_FORMATS


def step_times(args: Namespace, name: str) -> dict[str, float]:
    model = Namespace(**vars(args), model=None, quantization=name if name in WEIGHT_FORMATS else None)
    batches, length = [*args.batches, args.prompts], args.context + args.steps + 2
    llm = load_for_batches(model, batches, length, kv_cache_dtype="fp8" if name == "fp8-kv" else "auto")
    return workloads.step_times(as_subject(llm), args, args.batches)


def main(parser: ArgumentParser) -> None:
    add_shape_flag(parser)
    add_options_flag(parser)
    parser.add_argument("formats", nargs="+", choices=[*WEIGHT_FORMATS, "fp8-kv"])
    parser.add_argument("--batches", type=positive, nargs="+", default=[1, 16], help="of the decode steps")
    workloads.add_step_flags(parser)
    args = parser.parse_args()
    base = step_times(args, "bfloat16")
    for name in args.formats:
        gc.collect()  # so that two engines never share the device
        for workload, ms in step_times(args, name).items():
            report(f"{workload}, {name}", ms=ms, base_ms=base[workload], times_as_fast=base[workload] / ms)
