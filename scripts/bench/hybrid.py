"""Time a model with delta nets against its floors, and count how often it computes a shared prompt.

Any other shape runs too, to compare with. For experts, the floors assume that rows choose evenly:
the `experts` benchmark counts those that are really touched.
"""

import time
from argparse import ArgumentParser, Namespace
from itertools import groupby
from typing import Any

import jax

from jaxinfer import LLM
from jaxinfer.engine.paging import Copies
from jaxinfer.llm import instance_of
from jaxinfer.runtime.runner import Runner
from scripts import workloads
from scripts.bench.floors import decode_floor, prefill_floor
from scripts.command import SHAPES, positive, report
from scripts.llms import add_model_flags, as_subject, compile_and_try, load_with_buckets

# The sizes of each, and the length of its outputs.
SHARING = {"rollouts": (workloads.ROLLOUTS, 256), "agents": (workloads.AGENTS, 128)}
TAIL_ROWS = 512  # a bucket for the steps that hold only what follows the prompts' snapshots


def load_with_few_buckets(args: Namespace) -> LLM:
    """It has only those of the timed steps."""
    sharing = [SHARING[name] for name in args.workloads]
    batches = [batch for batch, _ in args.decodes] + [groups * size for (groups, size, *_), _ in sharing]
    lengths = [context + args.steps for _, context in args.decodes + args.prefills]
    lengths += [shared + own + length for (*_, shared, own), length in sharing]
    seats = max(batches + [batch for batch, _ in args.prefills])
    options = {"max_model_len": max(lengths) + 2, "disable_cascade_attn": not sharing}
    return load_with_buckets(args, [*batches, seats], [TAIL_ROWS], **options)


def full_step_ms(llm: LLM, batch: int, context: int, steps: int) -> float:
    """The mean over the steps in which every request decodes. They do not begin together, nor end so."""
    loop, launches = instance_of(llm).loop, []
    loop.step_observer = lambda tokens: launches.append((tokens, time.perf_counter()))
    prompts = [workloads.prompt(context) for _ in range(batch)]
    workloads.seconds(as_subject(llm), prompts, [1 + steps] * batch, temperature=1.0)
    loop.step_observer = None
    runs = (list(run) for tokens, run in groupby(launches, lambda launch: launch[0]) if tokens == batch)
    times = [moment for _, moment in max(runs, key=len, default=[])]
    if len(times) < 2:
        raise RuntimeError(f"{batch} requests never decoded together. Raise --steps, or enlarge the pool.")
    return 1e3 * (times[-1] - times[0]) / (len(times) - 1)


def snapshot_ms(runner: Runner, count: int) -> float:
    """Of saving one seat's state, when this many are saved at once."""
    workspace, repeats = runner._workspace, 10
    assert workspace and workspace.snapshots
    start = time.perf_counter()
    for _ in range(repeats):
        workspace.snapshots.copy(workspace.run, workspace.memory, Copies([(i, i) for i in range(count)], []))
    jax.block_until_ready(workspace.snapshots._layers)
    return 1e3 * (time.perf_counter() - start) / repeats / count


def floor_ms(llm: LLM, batch: int, keys: float) -> float:
    instance = instance_of(llm)
    config, size = instance.description.config, instance.runner.model.build.dtype.itemsize
    experts = config.experts
    touched = experts.count * (1 - (1 - experts.chosen / experts.count) ** batch) if experts else 0
    return decode_floor(config, size, touched, batch, keys)


def sharing(llm: LLM, name: str) -> None:
    """As in the standard workloads. The floor reads each group's prefix once, and computes no prompt."""
    ((groups, size, shared, own), length), subject, before = SHARING[name], as_subject(llm), llm.stats
    prompts = workloads.with_cached_prefixes(subject, groups, size, shared, own)
    ms = 1e3 * workloads.seconds(subject, prompts, [length] * len(prompts), temperature=1.0)
    floor, after = length * floor_ms(llm, len(prompts), shared / size + own + length / 2), llm.stats
    prompt_tokens = after.computed_tokens - before.computed_tokens - len(prompts) * (length - 1)
    report(
        name,
        output_tokens_per_s=1e3 * len(prompts) * length / ms,
        ms=ms,
        floor_ms=floor,
        over_floor=ms / floor,
        prompt_tokens_computed=prompt_tokens,
        times_computed=prompt_tokens / (groups * (shared + size * own)),
        preemptions=after.preemptions - before.preemptions,
    )


def main(parser: ArgumentParser) -> None:
    add_model_flags(parser)
    add = parser.add_argument
    sizes: dict[str, Any] = {"type": workloads.batch_size, "nargs": "*", "metavar": "NxTOKENS"}
    add("--decodes", **sizes, default=[(1, 1024), (64, 1024), (256, 1024)], help="requests and prompts")
    add("--prefills", **sizes, default=[(1, 1024), (16, 1024), (1, 32768)], help="the same")
    add("--workloads", nargs="*", choices=SHARING, default=list(SHARING), help="default: both")
    add("--steps", type=positive, default=workloads.DECODE_STEPS, help="decode steps in a call")
    add("--repeats", type=positive, default=2, help="a prefill's figure is the best of this many")
    parser.set_defaults(shape=SHAPES / "qwen3.5-9b")
    args = parser.parse_args()
    llm, loading = workloads.timed(load_with_few_buckets, args)
    instance = instance_of(llm)
    config, limits = instance.description.config, instance.description.layout.limits
    _, compiling = workloads.timed(compile_and_try, llm)
    pools = {"kv_tokens": limits.pages * limits.page_size, "snapshots": limits.snapshots}
    report("start", loading_s=loading, compiling_s=compiling, programs=llm.stats.compilations, **pools)
    for count in sorted({min(most, limits.seats, limits.snapshots) for most in (1, 16)} - {0}):
        report(f"snapshot, {count} at once", ms=instance.worker.call(snapshot_ms, instance.runner, count))

    for name in args.workloads:
        sharing(llm, name)
    for batch, context in args.prefills:
        ms = workloads.best_ms(as_subject(llm), args.repeats, batch, context, 1, temperature=1.0)
        per_token, floor = 1e3 * ms / (batch * context), prefill_floor(config, batch, context)
        report(
            f"prefill {batch}x{context}", ms=ms, us_per_token=per_token, floor_ms=floor, over_floor=ms / floor
        )
    for batch, context in args.decodes:
        ms, floor = (
            full_step_ms(llm, batch, context, args.steps),
            floor_ms(llm, batch, context + args.steps / 2),
        )
        report(f"decode {batch}x{context}", ms=ms, floor_ms=floor, over_floor=ms / floor)
