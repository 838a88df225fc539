"""Time the matmul tilings of a shape on this GPU, and record those that beat the cost model's choice.

Every tiling that is timed must give the same bits. Workers compile side by side and take turns on the GPU.
"""

import dataclasses
import itertools
import json
import multiprocessing
import os
from argparse import ArgumentParser
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.checkpoint import open_checkpoint
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.delta_net import delta_heads
from jaxinfer.models.layers import VOCAB_MULTIPLE, padded
from pallas_kernels.backend import Projection
from pallas_kernels.hopper.matmul import matmul
from pallas_kernels.hopper.tiles import TABLE, Problem, Tiles, candidates, default_tiles, estimated_us
from pallas_kernels.mosaic.problem import BLOCK_FP8
from pallas_kernels.options import compiler_options
from pallas_kernels.quantize import BLOCK_INPUTS, BLOCK_OUTPUTS, Quantized
from scripts.command import add_shape_flag, positive
from scripts.tune.gpu_trace import trace

ROWS = (8, 16, 32, 64, 128, 192, 256, 512, 1024, 2048, 4096, 8192)
DTYPES = ("bfloat16", "int8", "float8_e4m3fn", BLOCK_FP8)
HEAD_ROWS = (8, 16, 32, 64, 128, 192, 256, 1024)
UNCACHEABLE_BYTES = 2**27  # calls cycle through this many bytes of weights, so that L2 holds none
REPEATS = 7
WORTH_AN_ENTRY = 1.01
Job = tuple[Problem, list[Tiles]]


def problems(config: ModelConfig, rows: int, dtype: str) -> list[Problem]:
    hidden, wide = config.hidden_size, config.intermediate_size
    widths = dict.fromkeys(
        (config.num_heads * state.dim, state.heads * state.dim) for state in config.kv_states
    )
    gated = any(layer.gated for layer in config.layers)
    inputs = [(query, kv, kv, *[query] * gated) for query, kv in widths]
    outputs = [query for query, _ in widths]
    if config.recurrent:
        heads = delta_heads(config)
        gates = [heads.gate_stride] * 2 if dtype == "bfloat16" else []
        inputs.append((*[heads.key * heads.key_dim] * 2, heads.width, heads.width, *gates))
        outputs.append(heads.width)
    head = Problem(rows, (padded(config.vocab_size, VOCAB_MULTIPLE),), hidden, out_itemsize=4)
    return [
        *(Problem(rows, own, hidden, dtype=dtype) for own in inputs),
        *(Problem(rows, (hidden,), depth, dtype=dtype) for depth in outputs),
        Problem(rows, (wide, wide), hidden, gated=True, dtype=dtype),
        Problem(rows, (hidden,), wide, dtype=dtype),
        *[head] * (rows in HEAD_ROWS and dtype == "bfloat16"),
    ]


def shortlist(problem: Problem, sms: int, count: int) -> list[Tiles]:
    """The default first. The cost model may be wrong, so each tile shape gets only a few places."""
    ranked = sorted(candidates(problem), key=lambda tiles: estimated_us(problem, tiles, sms))
    ranked = list(dict.fromkeys([default_tiles(problem, sms), *ranked]))
    shapes = [(tiles.m, tiles.n) for tiles in ranked]
    return [t for i, t in enumerate(ranked) if shapes[:i].count(shapes[i]) < max(2, count // 4)][:count]


def _operands(problem: Problem) -> tuple[Any, list[Projection]]:
    def noise(seed: int, rows: int) -> tuple[jax.Array, Any]:
        values = jax.random.uniform(jax.random.key(seed, impl="rbg"), (rows, problem.depth), minval=-1)
        if problem.itemsize == 2:
            return (values / 4).astype(problem.dtype), None
        if problem.in_blocks:
            scale = jnp.full((problem.depth // BLOCK_INPUTS, rows // BLOCK_OUTPUTS if seed else rows), 1e-3)
            return (values * 60).astype(jnp.float8_e4m3fn), scale if seed else scale.T
        return (values * 60).astype(problem.dtype), jnp.full(max(rows, 64), 1e-3)

    (x, x_scale), *weights = itertools.starmap(noise, enumerate((problem.rows, *problem.widths)))
    return x if x_scale is None else Quantized(x, x_scale), [Projection(w, scale=s) for w, s in weights]


def _compile(problem: Problem, tilings: list[Tiles]) -> tuple[Any, Any, list[Any]]:
    """What makes the operands, what compares two results, and a program for each tiling."""
    make, sms = jax.jit(partial(_operands, problem)).lower().compile(), jax.devices()[0].core_count
    out_dtype = jnp.float32 if problem.out_itemsize == 4 else jnp.bfloat16
    op = partial(matmul, sms=sms, gated=problem.gated, out_dtype=out_dtype)
    programs = [
        jax.jit(partial(op, tiles=tiles)).lower(*make.out_info, np.int32(0)).compile(compiler_options("gpu"))
        for tiles in tilings
    ]
    return make, jax.jit(jnp.array_equal).lower(*[programs[0].out_info] * 2).compile(), programs


def time_tilings(gpu_turn: Any, jobs: list[Job]) -> list[tuple[Problem, dict[Tiles, float]]]:
    """Each tiling's median time, in microseconds."""
    compiled = list(itertools.starmap(_compile, jobs))

    def run_all() -> None:
        for (problem, tilings), (make, equal, programs) in zip(jobs, compiled, strict=True):
            copies = -(-UNCACHEABLE_BYTES // (problem.itemsize * sum(problem.widths) * problem.depth))
            (x, first), live, expected = make(), jnp.int32(problem.rows), None
            weights = itertools.cycle([first, *(make()[1] for _ in range(copies - 1))])
            for tiles, program in zip(tilings, programs, strict=True):
                for _ in range(REPEATS):
                    out = program(x, next(weights), live)
                expected = out if expected is None else expected
                if not equal(out, expected):
                    raise AssertionError(f"{problem.name}: {tiles} gives other bits")

    with gpu_turn:
        spent = [end - start for start, end, name in trace(run_all) if "mosaic" in name]
    medians: Iterator[float] = iter(np.median(np.reshape(spent, (-1, REPEATS)), axis=1).tolist())
    return [(problem, {tiles: next(medians) for tiles in tilings}) for problem, tilings in jobs]


def main(parser: ArgumentParser) -> None:
    add_shape_flag(parser)
    parser.add_argument("--model", help="a real model, in place of a shape")
    parser.add_argument("--rows", type=positive, nargs="+", default=ROWS)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--candidates", type=positive, default=15, help="tilings to time for each matmul")
    parser.add_argument("--output", type=Path, default=TABLE, help="default: the table that the kernels read")
    args = parser.parse_args()
    config = open_checkpoint(args.model or args.shape).config
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    table, context = json.loads(TABLE.read_bytes()), multiprocessing.get_context("spawn")
    work = dict.fromkeys(
        problem for rows in args.rows for dtype in args.dtypes for problem in problems(config, rows, dtype)
    )
    jobs = [(problem, shortlist(problem, jax.devices()[0].core_count, args.candidates)) for problem in work]
    workers = min(12, os.cpu_count() or 1, len(jobs))
    with context.Manager() as manager, context.Pool(workers) as pool:
        shares = pool.map(partial(time_tilings, manager.Lock()), [jobs[i::workers] for i in range(workers)])
    for problem, times in itertools.chain(*shares):
        print(problem.name, *(f"{us:.1f} us {dataclasses.astuple(t)}" for t, us in times.items()), sep="; ")
        estimated, fastest = next(iter(times)), min(times, key=times.__getitem__)
        table.pop(problem.name, None)
        if times[estimated] > WORTH_AN_ENTRY * times[fastest]:
            table[problem.name] = dataclasses.astuple(fastest)
    names = sorted(table, key=lambda name: (name.split(maxsplit=1)[1], int(name.split()[0])))
    lines = (f"  {json.dumps(name)}: {json.dumps(table[name])}" for name in names)
    args.output.write_text("{\n" + ",\n".join(lines) + "\n}\n")
