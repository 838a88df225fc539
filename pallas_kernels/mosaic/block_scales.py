"""Block FP8's scales inside a matmul. They come through shared memory with the operands of their step.

In global memory a block's scales lie together, for all rows or for every `BLOCK_OUTPUTS` of the outputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backend import Projection
from pallas_kernels.mosaic.common import THREADS, Ref
from pallas_kernels.mosaic.fragments import Fragments, equal, place_in
from pallas_kernels.mosaic.operands import MMA_COLUMNS
from pallas_kernels.mosaic.registers import Place, Real, Word, constant, fma, per_thread
from pallas_kernels.mosaic.threads import ptx, thread_index
from pallas_kernels.quantize import BLOCK_INPUTS, BLOCK_OUTPUTS, Quantized, Rows


class BlockScales(NamedTuple):
    rows: Ref  # [blocks, rows]
    weights: Sequence[Ref]  # each [blocks, out / BLOCK_OUTPUTS], with any experts' one after the other


def take_apart(
    x: Rows, projections: Sequence[Projection]
) -> tuple[Any, list[Projection], BlockScales | None]:
    """A kernel's inputs. The rows and the projections keep only the vectors that its epilogue applies."""
    if not isinstance(x, Quantized):
        return (x, None, None), list(projections), None
    if x.scale.ndim == 1:
        return x, list(projections), None
    scales = BlockScales(x.scale.T, [p.scale for p in projections])  # XLA cancels this with `quantize`'s
    return (x.values, None, None), [p._replace(scale=None) for p in projections], scales


def scale_shape(stages: int, rows: int, n: int, k: int) -> tuple[int, int]:
    """One stage more than the operands have, since a step's last scales are read after those are freed."""
    return (stages + 1) * (k // BLOCK_INPUTS), n // MMA_COLUMNS + rows


def scale_memory(scales: BlockScales | None, stages: int, rows: int, n: int, k: int) -> Any:
    return scales and plgpu.SMEM(scale_shape(stages, rows, n, k), jnp.float32)


@dataclass(frozen=True)
class ScaleStages:
    """A line for each block of inputs, with a scale for every 8 of the tile's columns, and then its rows'.

    Steps are counted over all of a block's tiles. The copies are `cp.async`, which the caller awaits.
    """

    memory: Ref  # a `scale_memory`
    n: int
    k: int
    threads: int = THREADS  # that copy together
    alike: int = MMA_COLUMNS  # wherever a tile starts, each so many of its columns have one scale

    @property
    def _blocks(self) -> int:
        return self.k // BLOCK_INPUTS

    def _first_line(self, count: jax.Array) -> jax.Array:
        return lax.rem(count, self.memory.shape[0] // self._blocks) * self._blocks

    def own(self, size: int) -> list[jax.Array]:
        """Which of so many scales this thread copies. Some may be past the end."""
        return [(thread_index() & (self.threads - 1)) + at for at in range(0, size, self.threads)]

    def _copy(
        self, count: Any, to: Any, sources: Sequence[Ref], which: Any, step: Any, column: Any, wanted: Any
    ) -> None:
        def emit(memory: Any, *values: Any) -> None:
            *refs, line, to, which, block, column, wanted = values
            target, source = Place.at(memory, line, to), place_in(refs, which, [block] * len(refs), column)
            copy = "@$2 cp.async.ca.shared.global [$0], [$1], 4;"
            ptx(copy, target.pointer, source.pointer, equal(wanted, constant(1)))

        for i in range(self._blocks):
            words = [self._first_line(count) + i, to, which, step * self._blocks + i, column, wanted]
            per_thread(emit, [self.memory, *sources], words, writes=True)

    def fetch_weights(
        self,
        count: Any,
        step: Any,
        groups: Sequence[Sequence[Ref]],
        which: Any,
        column: Any,
        wanted: Any = True,
    ) -> None:
        """An equal share of the tile from each group's `which`th weight."""
        width = self.n // len(groups) // MMA_COLUMNS
        (at,) = self.own(width)
        source = lax.div(column + at * MMA_COLUMNS, BLOCK_OUTPUTS)
        for i, sources in enumerate(groups):
            self._copy(count, i * width + at, sources, which, step, source, (at < width) & wanted)

    def fetch_rows(
        self, count: Any, step: Any, source: Ref, rows: Sequence[Any], height: int, wanted: Any = True
    ) -> None:
        """`rows` names the source's for each of `own(height)`."""
        for at, row in zip(self.own(height), rows, strict=True):
            self._copy(count, self.n // MMA_COLUMNS + at, [source], 0, step, row, (at < height) & wanted)

    def add(
        self, total: jax.Array, sums: jax.Array, count: Any, k: int, row: Any, column: int, layout: Any
    ) -> jax.Array:
        """`total` plus the scaled sums of the step's block at `k`, whose corner in the tile is given."""
        fragments = Fragments(layout)

        def emit(total: Any, sums: Any, memory: Any, line: Word, row: Word, column: Word) -> None:
            rows, columns = Place.at(memory, line, row), Place.at(memory, line, column)
            by_row = [rows.further(columns=further).read(1)[0] for further in fragments.further_rows(height)]
            for i in range(len(total[0])):
                # Reading and multiplying for every column would make a prefill a sixth slower.
                if (at := i * fragments.column_stride) % self.alike == 0:
                    (by_column,) = columns.further(columns=at // MMA_COLUMNS).read(1)
                    factors = [scale * by_column for scale in by_row]
                for down, tiles in enumerate(total):
                    tiles[i] = [
                        fma(Real(part), factors[2 * down + j // 2], Real(old)).word
                        for j, (part, old) in enumerate(zip(sums[down][i], tiles[i], strict=True))
                    ]

        height, line = len(total), self._first_line(count) + k // BLOCK_INPUTS
        first_row = self.n // MMA_COLUMNS + row + fragments.first_row()
        first_column = lax.div(column + fragments.first_column(), MMA_COLUMNS)
        return fragments.update(emit, [total, sums], [self.memory], [line, first_row, first_column])
