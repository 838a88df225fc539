"""Print where the GPU's time goes in prefill and in a decode step, kernel by kernel."""

import itertools
import re
from argparse import ArgumentParser
from collections import Counter, defaultdict
from functools import partial

from jaxinfer import LLM
from jaxinfer.llm import instance_of
from scripts.llms import add_model_flags, as_subject, load
from scripts.tune.gpu_trace import Kernel, trace
from scripts.workloads import AGENTS, ROLLOUTS, prompt, seconds, with_cached_prefixes

DECODE_STEPS = 12
SHARING = {"rollouts": (ROLLOUTS, 128), "agents": (AGENTS, 64)}  # with the tokens generated when half done


def print_table(title: str, kernels: list[Kernel], steps: int) -> None:
    """Kernels may overlap, so each is charged the time from the end of the last one to its own end.

    Matmuls are told apart by what precedes them.
    """
    spent, idle, calls = defaultdict[str, float](float), defaultdict[str, float](float), Counter[str]()
    previous = ""
    for (_, free_from, _), (start, end, name) in itertools.pairwise(kernels):
        label = kind = re.sub(r"_mosaic_gpu_kernel|_\d+$", "", name)
        if kind == "linear":
            label = f"linear after {previous}"
        spent[label] += end - free_from
        idle[label] += max(0, start - free_from)
        calls[label] += 1
        previous = kind
    print(f"\n{title}: {(kernels[-1][1] - kernels[0][1]) / steps:.0f} us")
    print(f"{'kernel':48}{'calls':>7}{'us each':>9}{'of it idle':>12}{'us in all':>11}")
    for label in sorted(spent, key=lambda label: -spent[label]):
        each = f"{spent[label] / calls[label]:9.1f}{idle[label] / calls[label]:12.1f}"
        print(f"{label[:47]:48}{calls[label] / steps:7.1f}{each}{spent[label] / steps:11.0f}")


def profile(llm: LLM, workload: str, temperature: float) -> None:
    subject, layers = as_subject(llm), instance_of(llm).description.config.num_layers
    if workload in SHARING:
        (groups, size, shared, own), generated = SHARING[workload]
        prompts = with_cached_prefixes(subject, groups, size, shared, own + generated)
    else:
        batch, context = map(int, workload.split("x"))
        prompts = [prompt(context) for _ in range(batch)]

    def generate(new_tokens: int) -> list[Kernel]:
        return trace(partial(seconds, subject, prompts, [new_tokens] * len(prompts), temperature=temperature))

    print_table(f"prefill, {workload}", generate(1), 1)
    # The prompts are cached now, so all requests start decoding within a few steps.
    kernels = generate(DECODE_STEPS + 8)
    layer_ends = [i for i, (*_, name) in enumerate(kernels) if "swiglu" in name]
    step_ends = layer_ends[::layers]
    steady = kernels[step_ends[-DECODE_STEPS - 4] : step_ends[-4] + 1]
    print_table(f"decode step, {workload}", steady, DECODE_STEPS)


def main(parser: ArgumentParser) -> None:
    parser.add_argument("workloads", nargs="+", help="rollouts, agents, or requests x tokens, as in 16x1024")
    add_model_flags(parser)
    parser.add_argument("--temperature", type=float, default=0.0)
    args = parser.parse_args()
    for workload in args.workloads:
        if workload not in SHARING and not re.fullmatch(r"[1-9]\d*x[1-9]\d*", workload):
            parser.error(f"{workload!r} is not rollouts, agents, or requests x tokens, as in 16x1024")
    llm = load(args)
    llm.warm_up()
    for workload in args.workloads:
        profile(llm, workload, args.temperature)
