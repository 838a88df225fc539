"""Print where the GPU's time goes in prefill and in a decode step, kernel by kernel."""

import argparse
import itertools
import re
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import jax
from workloads import CONFIG, benchmark_llm, prompt, seconds

from jaxinfer import LLM

DECODE_STEPS = 12
Kernel = tuple[float, float, str]  # its start and end in microseconds, and its name


def trace(llm: LLM, prompts: list[list[int]], new_tokens: int, temperature: float) -> list[Kernel]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            seconds(llm, prompts, [new_tokens] * len(prompts), temperature=temperature)
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    kernels = (
        (event.start_ns / 1e3, event.end_ns / 1e3, event.name)
        for plane in data.planes
        if "GPU" in plane.name
        for line in plane.lines
        if line.name.startswith("Stream")
        for event in line.events
        if not event.name.startswith("Memcpy") or "D2D" in event.name
    )
    return sorted(kernels, key=lambda kernel: kernel[1])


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


def profile(llm: LLM, batch: int, context: int, temperature: float) -> None:
    prompts = [prompt(context) for _ in range(batch)]
    print_table(f"prefill, {batch} x {context}", trace(llm, prompts, 1, temperature), 1)
    # The prompts are cached now, so all requests start decoding within a few steps.
    kernels = trace(llm, prompts, DECODE_STEPS + 8, temperature)
    layer_ends = [i for i, (*_, name) in enumerate(kernels) if "swiglu" in name]
    step_ends = layer_ends[:: CONFIG.num_layers]
    steady = kernels[step_ends[-DECODE_STEPS - 4] : step_ends[-4] + 1]
    print_table(f"decode step, {batch} x {context}", steady, DECODE_STEPS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", metavar="REQUESTSxTOKENS", help="such as 16x1024")
    parser.add_argument("--quantization", choices=["int8", "fp8"])
    parser.add_argument("--temperature", type=float, default=0.0)
    args = parser.parse_args()
    workloads = [workload.split("x") for workload in args.workloads]
    llm = benchmark_llm(None, quantization=args.quantization)
    llm.warm_up()
    for batch, context in workloads:
        profile(llm, int(batch), int(context), args.temperature)


if __name__ == "__main__":
    main()
