"""The way of a 4-bit weight to the tensor cores. `nibbles.py` has its layout, which shared memory keeps.

A warp copies and reads every fourth strip of a tile. Its lanes read neighbouring words, or the same scale.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels.mosaic.common import THREADS, Ref
from pallas_kernels.mosaic.fragments import place_in
from pallas_kernels.mosaic.nibbles import CODES_DTYPE, PAIRS, STRIP, WORD_INPUTS, Kind, Section, expand
from pallas_kernels.mosaic.operands import CHUNK, shared_address
from pallas_kernels.mosaic.registers import Word, constant
from pallas_kernels.mosaic.threads import WARP, inline, ptx, thread_index

WARPS = THREADS // WARP


@dataclass(frozen=True)
class Strips:
    """Stands where a weight's `Tile` does, for one warpgroup whose warps lie side by side."""

    memory: Ref
    rows: int
    width: int
    kind: Kind
    depth: int  # of the whole weight
    start: Any = 0

    def stage(self, index: Any) -> "Strips":
        return replace(self, start=self.start + index * self.kind.size(self.rows, self.width))

    def _regions(self) -> list[tuple[Section, Any]]:
        """Each section, and where this warp's first strip of it starts."""
        starts, warp = self.kind.starts(self.width), thread_index() >> 5
        return [
            (section, self.start + (self.rows // STRIP * start + warp * section.size(self.width)))
            for section, start in zip(self.kind.sections, starts, strict=False)
        ]

    def fetch(self, sources: Sequence[Ref], which: Any, line: Any, column: Any, wanted: Any) -> None:
        """Starts copying a rectangle of `sources[which]`, if it is wanted."""
        for (section, start), first in zip(self._regions(), self.kind.starts(self.depth), strict=False):
            self._copy(section, start, sources, which, line, first + section.offset(column), wanted)

    def _copy(
        self, section: Section, start: Any, refs: Sequence[Ref], which: Any, line: Any, byte: Any, wanted: Any
    ) -> None:
        """If a strip has few chunks, a warp copies several strips at once."""
        size, chunk = section.size(self.width), min(CHUNK, STRIP * section.itemsize)
        chunks, own_strips = size // chunk, self.rows // (WARPS * STRIP)
        lanes, thread = min(WARP, pl.next_power_of_2(chunks)), thread_index()
        own_chunk, own_strip = thread & (lanes - 1), lax.div(thread & (WARP - 1), lanes)
        sweeps = [*itertools.product(range(0, own_strips, WARP // lanes), range(0, chunks, lanes))]
        limits = [(min(own_strips - strip, WARP // lanes), min(chunks - at, lanes)) for strip, at in sweeps]
        inside = {limit: wanted & (own_strip < limit[0]) & (own_chunk < limit[1]) for limit in set(limits)}
        copy = f"@$2 cp.async.{'cg' if chunk == CHUNK else 'ca'}.shared.global.L2::128B [$0], [$1], {chunk};"
        pitch = STRIP * refs[0].shape[-1] * CODES_DTYPE.itemsize

        def emit(memory: Any, *values: Any) -> None:
            sources, (offset, which, line, word, *flags) = values[: len(refs)], values[len(refs) :]
            pointer = place_in(sources, which, [line] * len(refs), word).pointer
            for (strip, at), flag in zip(sweeps, flags, strict=True):
                further = WARPS * strip * pitch + at * chunk
                ptx(
                    copy,
                    shared_address(memory, offset, WARPS * strip * size + at * chunk),
                    utils.getelementptr(pointer, [further], ir.IntegerType.get_signless(8)),
                    arith.cmpi(arith.CmpIPredicate.ne, flag, constant(0)),
                )

        offset = start + (WARPS * own_strip * size + own_chunk * chunk)
        line += ((thread >> 5) + WARPS * own_strip) * STRIP
        own = offset, which, line, (byte + own_chunk * chunk) >> 2
        inline(emit, [self.memory, *refs], [*own, *map(inside.get, limits)], writes=True)

    def right_transposed(self, row: Any, rows: int, columns: range, m_warps: int) -> jax.Array:
        """As `Tile`'s, in bfloat16."""
        assert m_warps == 1 and rows == self.rows
        sections, lane = self.kind.sections, thread_index() & (WARP - 1)

        def word_at(memory: Any, offsets: Sequence[Any], strip: int, column: int) -> list[Word]:
            """What `columns` has of a word."""
            places = [
                shared_address(memory, offset, strip * section.size(self.width) + section.offset(column))
                for section, offset in zip(sections, offsets, strict=True)
            ]
            pairs = [i for i in range(PAIRS) if column + i * WORD_INPUTS // PAIRS in columns]
            return expand(
                self.kind.name, pairs, *(x.read("shared", at) for x, at in zip(sections, places, strict=True))
            )

        def emit(memory: Any, *offsets: Any) -> list[Word]:
            registers, strip_at = [], partial(word_at, memory, offsets)
            for column in range(columns.start & -WORD_INPUTS, columns.stop, WORD_INPUTS):
                by_strip = [strip_at(strip, column) for strip in range(0, rows // STRIP, WARPS)]
                for first in range(0, len(by_strip[0]), 2):  # an instruction takes two pairs
                    registers += [pair for pairs in by_strip for pair in pairs[first : first + 2]]
            return registers

        offsets = [start + section.own_offset(lane) for section, start in self._regions()]
        layout = plgpu.Layout.MMA_RHS(jnp.bfloat16, m_warps=1)
        kind = plgpu.ShapeDtypeStruct((len(columns), rows), jnp.dtype(jnp.bfloat16), layout)
        return inline(emit, [self.memory], offsets, returns=kind)
