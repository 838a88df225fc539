"""Print where the GPU's time goes in prefill and in a decode step, kernel by kernel."""

import argparse
import itertools
import re
from collections import Counter, defaultdict
from functools import partial

from gpu_trace import Kernel, trace
from standard import AGENTS, ROLLOUTS, SHAPES, add_shape_flag, with_cached_prefixes
from workloads import as_engine, benchmark_llm, prompt, seconds

from jaxinfer import LLM
from jaxinfer.checkpoint import open_checkpoint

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


def profile(llm: LLM, layers: int, workload: str, temperature: float) -> None:
    if workload in SHARING:
        (groups, size, shared, own), generated = SHARING[workload]
        prompts = with_cached_prefixes(as_engine(llm), groups, size, shared, own + generated)
    else:
        batch, context = map(int, workload.split("x"))
        prompts = [prompt(context) for _ in range(batch)]

    def generate(new_tokens: int) -> list[Kernel]:
        return trace(partial(seconds, llm, prompts, [new_tokens] * len(prompts), temperature=temperature))

    print_table(f"prefill, {workload}", generate(1), 1)
    # The prompts are cached now, so all requests start decoding within a few steps.
    kernels = generate(DECODE_STEPS + 8)
    layer_ends = [i for i, (*_, name) in enumerate(kernels) if "swiglu" in name]
    step_ends = layer_ends[::layers]
    steady = kernels[step_ends[-DECODE_STEPS - 4] : step_ends[-4] + 1]
    print_table(f"decode step, {workload}", steady, DECODE_STEPS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", help="rollouts, agents, or requests x tokens, as in 16x1024")
    add_shape_flag(parser)
    parser.add_argument("--quantization", choices=["int8", "fp8"])
    parser.add_argument("--temperature", type=float, default=0.0)
    args = parser.parse_args()
    llm = benchmark_llm(None, args.shape, quantization=args.quantization)
    llm.warm_up()
    for workload in args.workloads:
        profile(llm, open_checkpoint(SHAPES[args.shape]).config.num_layers, workload, args.temperature)


if __name__ == "__main__":
    main()
