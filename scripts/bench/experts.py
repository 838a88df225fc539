"""Time a mixture of experts, with the experts that each step touches and the floor that follows.

Steps are timed without returning their experts, unless --options asks for that. The sequences are then run
again as prompts that do return them, and choose as they did before.
"""

from argparse import ArgumentParser, Namespace

import numpy as np

from jaxinfer import LLM, SamplingParams
from jaxinfer.engine.scheduler import Step
from jaxinfer.llm import instance_of
from jaxinfer.runtime.layout import Layout
from jaxinfer.runtime.runner import Runner
from scripts import workloads
from scripts.bench.floors import decode_floor, prefill_floor
from scripts.command import SHAPES, report
from scripts.llms import add_model_flags, as_subject, load_with_buckets


def load_with_few_buckets(args: Namespace) -> LLM:
    """It has only those of the timed steps. They share no prefix, so it has no kernels for that."""
    options = {"disable_cascade_attn": True, "enable_return_routed_experts": True}
    longest = max(context for _, context in (*args.decodes, args.prefill)) + args.steps + 2
    return load_with_buckets(args, [batch for batch, _ in args.decodes], max_model_len=longest, **options)


def start_compiling(runner: Runner, layout: Layout, timed_with_experts: bool) -> None:
    """All programs side by side. Only the prefill must also return experts."""
    prefill = layout.buckets[-1]
    runner.routed = True
    runner._run_model(runner._rehearsal(), runner._batch(Step(), prefill), (prefill, {}), None)
    runner.routed = timed_with_experts
    list(runner.compile_programs(plain=True))


def choices(llm: LLM, sequences: list[list[int]], start: int) -> np.ndarray:
    """`[sequences, positions from start, layers, chosen]`."""
    runner = instance_of(llm).runner
    llm.reset_prefix_cache()
    before, runner.routed = runner.routed, True
    params = SamplingParams(max_tokens=1, routed_experts_prompt_start=start)
    outputs = llm.generate(sequences, params, use_tqdm=False)
    runner.routed = before
    return np.array([output.outputs[0].routed_experts for output in outputs])


def touched(steps: np.ndarray) -> float:
    """The mean number of different experts in a layer, from `[steps, rows, layers, chosen]`."""
    ids = np.sort(steps.swapaxes(1, 2).reshape(len(steps) * steps.shape[2], -1))
    return float(1 + (ids[:, 1:] != ids[:, :-1]).sum(1).mean())


def main(parser: ArgumentParser) -> None:
    add_model_flags(parser)
    workloads.add_expert_flags(parser)
    parser.set_defaults(shape=SHAPES / "qwen3-30b-a3b")
    args = parser.parse_args()
    timed_with_experts = args.options.pop("enable_return_routed_experts", False)
    llm, loading = workloads.timed(load_with_few_buckets, args)
    instance, subject = instance_of(llm), as_subject(llm)
    config, layout, runner = instance.description.config, instance.description.layout, instance.runner
    _, compiling = workloads.timed(instance.worker.call, start_compiling, runner, layout, timed_with_experts)
    report("start", loading_s=loading, compiling_s=compiling, programs=llm.stats.compilations)

    def row(name: str, ms: float, steps: np.ndarray, floor: float) -> None:
        report(name, ms=ms, experts_touched=touched(steps), floor_ms=floor, over_floor=ms / floor)

    for batch, context in args.decodes:
        ms, sequences = workloads.full_decode(subject, args.repeats, batch, context, args.steps)
        steps = choices(llm, sequences, context).swapaxes(0, 1)
        size, keys = runner.model.build.dtype.itemsize, context + args.steps / 2
        row(f"decode {batch}x{context}", ms, steps, decode_floor(config, size, touched(steps), batch, keys))
    batch, context = args.prefill
    ms = workloads.best_ms(subject, args.repeats, batch, context, 1, temperature=1.0)
    first_step = np.concatenate(choices(llm, [workloads.prompt(context) for _ in range(batch)], 0))
    steps = first_step[None, : layout.limits.step_rows]
    row(f"prefill {batch}x{context}", ms, steps, prefill_floor(config, batch, context))
