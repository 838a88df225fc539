"""Time the matmul tilings of a model's shapes on this GPU, and record the fastest in the tile table.

Every tiling that is timed must give the same bits. Workers compile side by side and take turns on the GPU.
"""

import argparse
import dataclasses
import json
import multiprocessing
import os
import time
from collections.abc import Container
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.checkpoint import open_checkpoint
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.layers import VOCAB_MULTIPLE
from pallas_kernels.backend import Projection
from pallas_kernels.hopper.matmul import matmul
from pallas_kernels.hopper.tiles import TABLE, Problem, Tiles, candidates, estimated_cycles
from pallas_kernels.options import compiler_options
from pallas_kernels.quantize import Quantized

ROWS = (8, 16, 32, 64, 128, 192, 256, 512, 1024, 2048, 4096, 8192)
DTYPES = ("bfloat16", "int8", "float8_e4m3fn")
HEAD_ROWS = (8, 16, 32, 64, 128, 192, 256, 1024)
BORROWERS = (16, 32, 64)  # without entries of their own, these rows get the one for 8
UNCACHEABLE_BYTES = 2**28  # calls cycle through this many bytes of weights, so that L2 holds none


def problems(config: ModelConfig, rows: int, dtype: str) -> list[Problem]:
    hidden, wide = config.hidden_size, config.intermediate_size
    query, kv = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    vocab = config.vocab_size + -config.vocab_size % VOCAB_MULTIPLE
    return [
        Problem(rows, (query, kv, kv), hidden, dtype=dtype),
        Problem(rows, (hidden,), query, dtype=dtype),
        Problem(rows, (wide, wide), hidden, gated=True, dtype=dtype),
        Problem(rows, (hidden,), wide, dtype=dtype),
        *[Problem(rows, (vocab,), hidden, out_itemsize=4)] * (rows in HEAD_ROWS and dtype == "bfloat16"),
    ]


def tallest_served(problem: Problem, tuned: Container[str]) -> Problem:
    """An entry must leave shared memory for the inputs of all the rows that borrow it."""
    borrowers = [dataclasses.replace(problem, rows=rows) for rows in BORROWERS if problem.rows == 8]
    return [problem, *(borrower for borrower in borrowers if borrower.name not in tuned)][-1]


def shortlist(problem: Problem, tuned: Container[str], sms: int, count: int) -> list[Tiles]:
    """The estimate is rough, so each tile shape gets at most a few of the places."""
    legal = candidates(tallest_served(problem, tuned))
    ranked = sorted(legal, key=lambda tiles: estimated_cycles(problem, tiles, sms))
    shapes = [(tiles.m, tiles.n) for tiles in ranked]
    return [t for i, t in enumerate(ranked) if shapes[:i].count(shapes[i]) < max(3, count // 3)][:count]


def tune(
    gpu_turn: Any, tuned: Container[str], count: int, problem: Problem
) -> tuple[Problem, list[tuple[float, Tiles]]]:
    """Microseconds for each tiling, fastest first."""
    sms, weight_bytes = jax.devices()[0].core_count, problem.itemsize * sum(problem.widths) * problem.depth
    copies = -(-UNCACHEABLE_BYTES // weight_bytes)
    calls = max(2, min(32, 2**31 // (weight_bytes * max(1, problem.rows // 256))))
    options = {
        "sms": sms,
        "gated": problem.gated,
        "out_dtype": "float32" if problem.out_itemsize == 4 else "bfloat16",
    }
    x, weights = (problem.rows, problem.depth), [(width, problem.depth) for width in problem.widths]
    shapes = [x] * -(-calls // copies), [weights] * min(copies, calls)

    def inputs(make: Any) -> Any:
        return jax.tree.map(make, list(shapes), is_leaf=lambda shape: isinstance(shape, tuple))

    def compiled(tiles: Tiles) -> Any:
        @jax.jit
        def once(x: jax.Array, ws: list[jax.Array], scales: dict[int, jax.Array], live: jax.Array) -> Any:
            rows = Quantized(x, scales[0]) if scales else x
            return matmul(
                rows, [Projection(w, scale=scales.get(len(w))) for w in ws], live, tiles=tiles, **options
            )

        def many(xs: Any, ws: Any) -> tuple[jax.Array, Any]:
            lengths = {0: max(problem.rows, 64)} | {width: width for width in problem.widths}
            scales = {key: jnp.full(n, 1e-3) for key, n in lengths.items() if problem.itemsize == 1}
            outs = [
                once(xs[i // copies], ws[i % copies], scales, jnp.int32(problem.rows)) for i in range(calls)
            ]
            # Returning them all would make dispatch slower than the kernels.
            return outs[0], sum(out[0, 0] for out in outs)

        lowered = jax.jit(many).lower(*inputs(lambda shape: jax.ShapeDtypeStruct(shape, problem.dtype)))
        return lowered.compile(compiler_options("gpu"))

    programs = {tiles: compiled(tiles) for tiles in shortlist(problem, tuned, sms, count)}

    @partial(jax.jit, static_argnums=1)
    def noise(key: jax.Array, shape: tuple[int, int]) -> jax.Array:
        return (jax.random.normal(key, shape) * (30 if problem.itemsize == 1 else 1 / 8)).astype(
            problem.dtype
        )

    key = np.zeros(2, np.uint32)
    makers = {shape: noise.lower(key, shape).compile() for shape in {x, *weights}}
    out = next(iter(programs.values())).out_info[0]
    equal = jax.jit(jnp.array_equal).lower(out, out).compile()
    with gpu_turn:
        args, times, expected = (
            inputs(lambda shape: makers[shape](key)),
            dict.fromkeys(programs, np.inf),
            None,
        )
        for tiles, program in programs.items():
            output = program(*args)[0]
            expected = output if expected is None else expected
            if not equal(output, expected):
                raise AssertionError(f"{problem.name}: {tiles} gives other bits")
        for _ in range(3):
            for tiles, program in programs.items():
                start = time.perf_counter()
                for _ in range(4):
                    program(*args)
                jax.block_until_ready(program(*args))
                times[tiles] = min(times[tiles], (time.perf_counter() - start) * 1e6 / (5 * calls))
    return problem, sorted(((spent, tiles) for tiles, spent in times.items()), key=lambda pair: pair[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=Path(__file__).with_name("llama-3.1-8b"))
    parser.add_argument("--rows", type=int, nargs="+", default=ROWS)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--candidates", type=int, default=15, help="tilings to time for each matmul")
    args = parser.parse_args()
    config = open_checkpoint(args.model).config
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.075"  # for each of 12 workers
    table, context = json.loads(TABLE.read_bytes()), multiprocessing.get_context("spawn")
    work = dict.fromkeys(
        problem for rows in args.rows for dtype in args.dtypes for problem in problems(config, rows, dtype)
    )
    with context.Manager() as manager, context.Pool(min(12, os.cpu_count() or 1)) as pool:
        job = partial(tune, manager.Lock(), set(table), args.candidates)
        for problem, timings in pool.imap_unordered(job, work):
            print(
                problem.name,
                *(f"{us:.1f} us {dataclasses.astuple(t)}" for us, t in timings),
                sep="; ",
                flush=True,
            )
            table[problem.name] = dataclasses.astuple(timings[0][1])
            names = sorted(table, key=lambda name: (name.split(maxsplit=1)[1], int(name.split()[0])))
            lines = (f"  {json.dumps(name)}: {json.dumps(table[name])}" for name in names)
            TABLE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
