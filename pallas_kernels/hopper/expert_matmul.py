"""The grouped matmul: persistent and warp-specialised, with the dense one's ring and so its arithmetic."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.backend import Projection
from pallas_kernels.hopper.gathering import GatheringRing, barrier_memory
from pallas_kernels.hopper.ring import piece_of, ring_memory
from pallas_kernels.hopper.tiles import Tiles
from pallas_kernels.mosaic import epilogue
from pallas_kernels.mosaic.block_scales import ScaleStages, scale_memory, take_apart
from pallas_kernels.mosaic.common import ROW_GROUP
from pallas_kernels.mosaic.expert_work import Corner, Grouped, Work
from pallas_kernels.mosaic.launch import EARLY_START_ROWS, await_inputs, let_next_start
from pallas_kernels.mosaic.router import PairLists
from pallas_kernels.mosaic.threads import WIDE_COLUMNS, launch
from pallas_kernels.quantize import BLOCK_OUTPUTS, Rows


def expert_matmul(
    problem: Grouped,
    x: Rows,
    projections: Sequence[Projection],
    lists: PairLists,
    *,
    tiles: Tiles,
    sms: int,
    out_dtype: DTypeLike,
    activation: str = "silu",
) -> jax.Array:
    """Each projection has its experts' rows one after the other."""
    operands, projections, block_scales = take_apart(x, projections)
    out_n, steps = tiles.n // len(projections), problem.depth // tiles.k
    piece, workers = math.gcd(out_n, WIDE_COLUMNS), min(sms, problem.most_tiles(tiles.m, out_n))
    alike = math.gcd(BLOCK_OUTPUTS, out_n, problem.width)
    moves_registers = tiles.consumers == 2
    loads_early = tiles.n <= 128  # as in the dense matmul

    def expert_kernel(x_refs: Any, projection_refs: Any, list_refs: Any, *refs: Any) -> None:
        scale_refs, out_ref, x_smem, w_smem, scale_smem, full, free, copied = refs
        scales = scale_refs and ScaleStages(scale_smem, tiles.n, tiles.k, alike=alike)
        ring = GatheringRing(x_smem, w_smem, full, free, tiles, tiles.m, steps, copied, scales=scales)
        worker, wg = lax.axis_index("worker"), lax.axis_index("wg")
        if problem.rows <= EARLY_START_ROWS:
            let_next_start()
        ring.initialise()
        await_inputs()  # even the weights depend on the router
        work = Work(problem, list_refs, tiles.m, out_n)
        own_tiles = lax.div(work.tiles - worker + (workers - 1), workers)

        def produce(nth: jax.Array) -> None:
            corner = work.corner(nth * workers + worker)
            lines, wanted = work.inputs(corner, ring.x_tile.own_rows())
            scale_rows = work.inputs(corner, scales.own(tiles.m))[0] if scales else []

            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                stage = ring.await_free(nth * steps + step)
                tile = pl.ds(pl.multiple_of(corner.line, ROW_GROUP), out_n), pl.ds(step * tiles.k, tiles.k)
                for i, refs in enumerate(projection_refs):
                    target = w_smem.at[stage, pl.ds(i * out_n, out_n)]
                    plgpu.copy_gmem_to_smem(refs.weight.at[tile], target, full.at[stage])
                if scales:
                    count, groups = nth * steps + step, [[ref] for ref in scale_refs.weights]
                    scales.fetch_weights(count, corner.expert * steps + step, groups, 0, corner.column)
                    scales.fetch_rows(count, step, scale_refs.rows, scale_rows, tiles.m)
                ring.gather(stage, x_refs[0], lines, wanted, step * tiles.k)

        def producer() -> None:
            if moves_registers:
                plgpu.set_max_registers(56, action="decrease")
            pl.loop(0, own_tiles)(produce)
            ring.await_last(own_tiles)

        def multiply(nth: jax.Array, corner: Corner, row: jax.Array) -> None:
            def load_columns() -> list[Any]:
                return [epilogue.load_columns([refs], corner.line, out_n, piece) for refs in projection_refs]

            outputs = work.outputs(corner, row, tiles.share, x_refs, plgpu.Layout.WGMMA)
            early = load_columns() if loads_early else None
            products = ring.products(nth, wg - 1)
            for at, *by_column in zip(range(0, out_n, piece), *(early or load_columns()), strict=True):
                result, *up = (
                    epilogue.finish(piece_of(products, i * out_n + at, piece), outputs.vectors, columns)
                    for i, columns in enumerate(by_column)
                )
                places = outputs.places(corner.column + at, piece)
                write = places.write_wide if piece == WIDE_COLUMNS else places.write
                write(out_ref, epilogue.gated(result, up[0], activation) if up else result)

        def pass_over(nth: jax.Array, corner: Corner, row: jax.Array) -> None:
            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                plgpu.barrier_arrive(free.at[ring.await_full(nth * steps + step)])

        def consumer() -> None:
            if moves_registers:
                plgpu.set_max_registers(224, action="increase")

            @pl.loop(0, own_tiles)
            def _(nth: jax.Array) -> None:
                corner, row = work.corner(nth * workers + worker), (wg - 1) * tiles.share
                if tiles.consumers == 1:
                    multiply(nth, corner, row)
                else:
                    lax.cond(row < corner.left, multiply, pass_over, nth, corner, row)

        lax.cond(wg == 0, producer, consumer)

    return launch(
        expert_kernel,
        (operands, projections, lists, block_scales),
        jax.ShapeDtypeStruct((problem.pairs, problem.width), out_dtype),
        [
            *ring_memory(tiles, tiles.stages, tiles.m, operands[0].dtype),
            scale_memory(block_scales, tiles.stages, tiles.consumers * tiles.share, tiles.n, tiles.k),
            plgpu.Barrier(num_arrivals=len(projections), num_barriers=tiles.stages),
            plgpu.Barrier(num_arrivals=tiles.consumers, num_barriers=tiles.stages),
            barrier_memory(tiles.stages),
        ],
        name="expert_swiglu" if problem.gated else "expert_linear",
        grid={"worker": workers},
        warpgroups=tiles.consumers + 1,
    )
