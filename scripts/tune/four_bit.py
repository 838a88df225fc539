"""Time the likely tilings of a shape's 4-bit matmuls on this GPU, beside the cost model's estimates.

All must give the same bits. On Hopper, tall steps are also timed with the weights expanded first.
"""

import itertools
from argparse import ArgumentParser
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.checkpoint import open_checkpoint
from pallas_kernels.backend import SKIP_PADDING_FROM
from pallas_kernels.four_bit import Coding, FourBit
from pallas_kernels.hopper import Hopper
from pallas_kernels.mosaic import Card, Mosaic
from pallas_kernels.mosaic.four_bit_ops import FourBitOps
from pallas_kernels.mosaic.four_bit_tiles import candidates, estimated_cycles
from pallas_kernels.mosaic.nibbles import Kind
from pallas_kernels.mosaic.problem import Problem
from pallas_kernels.options import compiler_options
from scripts.command import add_shape_flag, positive
from scripts.tune.gpu_trace import trace
from scripts.tune.tiles import REPEATS, UNCACHEABLE_BYTES, problems


def _weights(backend: FourBitOps, problem: Problem, coding: Coding) -> list[FourBit]:
    def one(seed: int, width: int) -> FourBit:
        codes: Any = np.random.default_rng(seed).integers(0, 256, (width, coding.depth // 2), np.uint8)
        small = codes[:, : -(-coding.depth // coding.group)] & 15
        scales = (small / 256).astype(jnp.bfloat16) if coding.kind == "int4" else small + 110
        return backend.pack_four_bit(
            FourBit(codes, None, scales, small if coding.has_zeros else None, coding)
        )

    return [*itertools.starmap(one, enumerate(problem.widths))]


def _ways(backend: FourBitOps, problem: Problem, kind: Kind, count: int) -> dict[str, Any]:
    """By name, with the cost model's choice first. It may be wrong, so each tile shape gets few places."""
    cycles = partial(estimated_cycles, problem, card=backend.gpu)
    ranked = sorted(candidates(problem, kind, backend.gpu), key=cycles)
    shapes = [(tiles.m, tiles.n) for tiles in ranked]
    tilings = [t for i, t in enumerate(ranked) if shapes[:i].count(shapes[i]) < max(2, count // 2)][:count]
    in_registers = partial(FourBitOps.multiply_four_bit, backend)
    ways = {
        f"{t.m, t.n, t.k, t.stages}, {cycles(t):.0f} cycles": partial(in_registers, tiles=t) for t in tilings
    }
    if isinstance(backend, Hopper) and problem.rows >= SKIP_PADDING_FROM:
        return {**ways, "expanded": backend.multiply_expanded}
    return ways


def time_ways(backend: FourBitOps, problem: Problem, weights: list[FourBit], count: int) -> dict[str, float]:
    """Median times in microseconds, from the start of a way's first kernel to the end of its last."""
    x = jnp.asarray(np.random.default_rng(0).standard_normal((problem.rows, problem.depth)), jnp.bfloat16)
    live, ways = jnp.int32(problem.rows), _ways(backend, problem, Kind.of(weights[0].coding), count)
    options = {"gated": problem.gated, "out_dtype": x.dtype}
    lowered = [jax.jit(partial(way, **options)).lower(x, weights, live) for way in ways.values()]
    with ThreadPoolExecutor() as pool:
        programs = list(pool.map(lambda program: program.compile(compiler_options("gpu")), lowered))
    needed = -(-UNCACHEABLE_BYTES * 2 // (sum(problem.widths) * problem.depth))
    copies = itertools.cycle([jax.tree.map(jnp.copy, weights) for _ in range(max(needed, 2))])
    expected = np.asarray(programs[0](x, weights, live)).tobytes()
    for name, program in zip(ways, programs, strict=True):
        if np.asarray(program(x, weights, live)).tobytes() != expected:
            raise AssertionError(f"{problem.name}: {name} gives other bits")

    def run_all() -> None:
        for program, _ in itertools.product(programs, range(REPEATS)):
            program(x, next(copies), live).block_until_ready()

    spent, first = [], None
    for start, end, name in (kernel for kernel in trace(run_all) if "mosaic" in kernel[2]):
        first = start if first is None else first
        if not name.startswith("expand"):
            spent.append(end - first)
            first = None
    return dict(zip(ways, np.median(np.reshape(spent, (-1, REPEATS)), axis=1).tolist(), strict=True))


def main(parser: ArgumentParser) -> None:
    add_shape_flag(parser)
    parser.add_argument("--rows", type=positive, nargs="+", default=(8, 16, 64, 512))
    parser.add_argument("--kind", choices=("int4", "mxfp4"), default="int4")
    parser.add_argument("--group", type=int, choices=(32, 64, 128), default=128)
    parser.add_argument("--zeros", action="store_true", help="give int4 zero points")
    parser.add_argument("--mosaic", action="store_true", help="use that backend on an H100 too")
    parser.add_argument("--candidates", type=positive, default=8, help="tilings to time for each matmul")
    args = parser.parse_args()
    if args.zeros and args.kind != "int4":
        parser.error("only int4 has zero points")
    config, card = open_checkpoint(args.shape).config, Card.of(jax.devices()[0])
    backend = Hopper(card.sms) if card.capability == (9, 0) and not args.mosaic else Mosaic(card)
    for problem in (problem for rows in args.rows for problem in problems(config, rows, "bfloat16")):
        if problem.out_itemsize == 2:  # the head stays in bfloat16
            weights = _weights(backend, problem, Coding(args.kind, args.group, problem.depth, args.zeros))
            times = time_ways(backend, problem, weights, args.candidates)
            print(
                problem.name, *(f"{us:8.1f} us  {name}" for name, us in times.items()), sep="\n", flush=True
            )
