"""Time steps with LoRA adapters on every projection, over the same steps of the base model.

Two engines are loaded in turn: one with LoRA off, and one with it on. The second runs the first's programs
while no request has an adapter.
"""

import gc
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any

from jaxinfer import LLM, LoRARequest
from jaxinfer.llm import instance_of
from jaxinfer.verify.adapters import random_lora
from scripts import workloads
from scripts.command import positive, report
from scripts.llms import add_model_flags, as_subject, load_for_batches


def start(args: Namespace, **options: Any) -> LLM:
    batches = 1, max(args.batch, args.prompts)
    return load_for_batches(args, batches, args.context + args.steps + 2, **options)


def using(llm: LLM, adapters: Sequence[LoRARequest]) -> workloads.Subject:
    """Its requests take the adapters in turn, so that neighbouring rows differ."""

    def generate(prompts: Sequence[list[int]], params: list[Any]) -> list[list[int]]:
        lora = list(islice(cycle(adapters), len(prompts)))
        return [
            x.outputs[0].token_ids for x in llm.generate(prompts, params, use_tqdm=False, lora_request=lora)
        ]

    return as_subject(llm)._replace(generate=generate) if adapters else as_subject(llm)


def main(parser: ArgumentParser) -> None:
    add_model_flags(parser)
    for flag, default, text in [
        ("--rank", 16, "of each adapter"),
        ("--adapters", 16, "how many the mixed batch has"),
        ("--batch", 64, "requests in the larger decode step"),
    ]:
        parser.add_argument(flag, type=positive, default=default, help=f"{text} (default: %(default)s)")
    workloads.add_step_flags(parser)
    args = parser.parse_args()
    batches = 1, args.batch
    base = workloads.step_times(as_subject(start(args)), args, batches)
    gc.collect()  # so that the two never share the device

    def compare(case: str, times: dict[str, float]) -> None:
        for name, ms in times.items():
            report(f"{name}, {case}", ms=ms, base_ms=base[name], over_base=ms / base[name])

    llm = start(args, enable_lora=True, max_loras=args.adapters, max_lora_rank=args.rank)
    config, adapters = instance_of(llm).description.config, []
    for seed in range(args.adapters):
        llm.add_lora(request := random_lora(config, seed, args.rank))
        adapters.append(LoRARequest(request.lora_name, request.lora_int_id))
    for case, some in (("LoRA on and unused", []), ("one adapter", adapters[:1])):
        compare(case, workloads.step_times(using(llm, some), args, batches))
    compare(f"{len(adapters)} adapters", workloads.decode_times(using(llm, adapters), args, [args.batch]))
