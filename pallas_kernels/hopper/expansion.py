"""A 4-bit weight in bfloat16, for the length of one tall matmul. A block takes a strip."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import utils
from jaxlib.mlir import ir

from pallas_kernels.four_bit import FourBit
from pallas_kernels.mosaic.common import Ref
from pallas_kernels.mosaic.launch import await_inputs
from pallas_kernels.mosaic.nibbles import PAIRS, STRIP, WORD_INPUTS, Kind, expand
from pallas_kernels.mosaic.registers import Place, Word, constant
from pallas_kernels.mosaic.strips import WARPS
from pallas_kernels.mosaic.threads import WARP, address, inline, launch, thread_index, transposed

_AT_ONCE = 4  # words that a thread has in flight


def expand_weight(weight: FourBit, after: jax.Array, live: jax.Array) -> jax.Array:
    """It takes `after` only so that XLA cannot run it sooner, and hold many layers' results at once."""
    kind, (width, depth) = Kind.of(weight.coding), (len(weight.weight), weight.coding.depth)
    sections, words = kind.sections, depth // WORD_INPUTS

    def expand_kernel(packed_ref: Ref, live_ref: Ref, after_ref: Ref, out_ref: Ref) -> None:
        await_inputs()
        thread, line = thread_index(), lax.axis_index("strip") * STRIP
        lane = thread & (WARP - 1)

        def emit(out_ref: Any, packed_ref: Any, line: Word, own_line: Word, *places: Word) -> None:
            strip, offsets = address(packed_ref, line, constant(0)), iter(places[_AT_ONCE:])

            def next_place() -> Any:
                return utils.getelementptr(strip, [next(offsets)], ir.IntegerType.get_signless(8))

            loaded = [[section.read("global", next_place()) for section in sections] for _ in range(_AT_ONCE)]
            for column, operands in zip(places, loaded, strict=False):
                neighbours = transposed(expand(kind.name, range(PAIRS), *operands))
                Place.at(out_ref, own_line, column).write_words(neighbours, constant(1))

        @pl.loop(0, jnp.where(live_ref[0] > 0, -(-words // (_AT_ONCE * WARPS)), 0))
        def _(turn: jax.Array) -> None:
            first = (turn * WARPS + (thread >> 5)) * _AT_ONCE
            # Past the end, the last word is written again.
            starts = [jnp.minimum(first + i, words - 1) * WORD_INPUTS for i in range(_AT_ONCE)]
            columns = [start + (lane & 3) * (WORD_INPUTS // 4) for start in starts]
            offsets = [
                begins + section.offset(start) + section.own_offset(lane)
                for start in starts
                for section, begins in zip(sections, kind.starts(depth), strict=False)
            ]
            inline(emit, [out_ref, packed_ref], [line, line + (lane >> 2), *columns, *offsets], writes=True)

    out_type = jax.ShapeDtypeStruct((width, depth), jnp.bfloat16)
    inputs = weight.weight, live.reshape(1), after
    return launch(expand_kernel, inputs, out_type, name="expand", grid={"strip": width // STRIP})
