"""How 4-bit weights lie in a GPU's memory, and how a thread turns them into bfloat16.

A weight is cut into strips of 8 outputs, each of which is one stretch of memory. A strip has a word for each
lane of a warp and each 32 inputs. That word holds the lane's four pairs of the tensor cores' right operand,
with a pair's first code in its low half. Then come its scales and any zero points, 8 side by side for each
group. All are in one array, since a step costs the host some microseconds for each array that it takes.
That keeps one row for each output, but only so that its shape tells the width.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxlib.mlir.dialects import arith

from pallas_kernels.four_bit import MIDDLE, Coding, FourBit
from pallas_kernels.mosaic.operands import PANEL
from pallas_kernels.mosaic.registers import Word, constant, twice
from pallas_kernels.mosaic.threads import ptx

STRIP, WORD_INPUTS, PAIRS = 8, 32, 4
CODES_DTYPE = jnp.dtype("uint32")

# Where each pair has the bits of a code, in half a word. The first pair's lie where a bfloat16 needs them: at
# the end of its mantissa, or around the ends of its exponent. The others get there in few shifts.
_BITS = {
    "int4": [(0, 1, 2, 3), (4, 5, 6, 7), (8, 9, 10, 11), (12, 13, 14, 15)],
    "mxfp4": [(6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (10, 11, 13, 14)],
}
_ONE, _PLUS_128, _MINUS_128, _MINUS_ZERO, _TWO_TO_126 = 0x3F80, 0x4300, 0xC300, 0x8000, 0x7E80  # in bfloat16


def stored_group(coding: Coding) -> int:
    """Groups are repeated down to a size that divides the depth, and so the steps through it."""
    if (group := math.gcd(coding.depth, 128, min(coding.group, coding.depth))) < WORD_INPUTS:
        raise ValueError(
            f"The GPU kernels need 4-bit groups of a multiple of {WORD_INPUTS} inputs, not {coding.group} "
            f"of {coding.depth}. Use backend='portable'."
        )
    return group


class Section(NamedTuple):
    """Of a strip: its codes, its scales or its zero points."""

    itemsize: int
    inputs: int  # that an element serves

    def size(self, inputs: int) -> int:
        """Its bytes for so many inputs, which are whole groups or lie within one."""
        return self.offset(max(inputs, self.inputs))

    def offset(self, column: Any) -> Any:
        whole = column // self.inputs if isinstance(column, int) else lax.div(column, self.inputs)
        return whole * STRIP * self.itemsize

    def own_offset(self, lane: jax.Array) -> jax.Array:
        """Among the elements for the same inputs."""
        return (lane if self == _CODES else lane >> 2) * self.itemsize

    def read(self, space: str, place: Any) -> Word:
        return ptx(f"ld.{space}.u{8 * self.itemsize} $0, [$1];", place, results=1)[0]


_CODES = Section(itemsize=4, inputs=8)


class Kind(NamedTuple):
    """All that a kernel needs to know of a weight's coding."""

    name: str
    group: int  # as stored
    has_zeros: bool

    @classmethod
    def of(cls, coding: Coding) -> "Kind":
        return cls(coding.kind, stored_group(coding), coding.has_zeros)

    @property
    def sections(self) -> list[Section]:
        scales = Section(2 if self.name == "int4" else 1, self.group)
        return [_CODES, scales, *[Section(1, self.group)] * self.has_zeros]

    def starts(self, inputs: int) -> list[int]:
        """Of each section, in the bytes of a strip with so many inputs, and then their end."""
        return [*itertools.accumulate((section.size(inputs) for section in self.sections), initial=0)]

    def size(self, outputs: int, inputs: int) -> int:
        """In bytes."""
        return outputs // STRIP * self.starts(inputs)[-1]


def _strips_of_codes(codes: jax.Array, coding: Coding) -> jax.Array:
    by_pair = codes.reshape(-1, STRIP, coding.depth // WORD_INPUTS, PAIRS, 4).astype(CODES_DTYPE)
    words: Any = sum(
        (by_pair[:, :, :, pair] >> (4 * half + bit) & 1) << (16 * half + place)
        for pair, places in enumerate(_BITS[coding.kind])
        for bit, place in enumerate(places)
        for half in (0, 1)
    )
    return words.swapaxes(1, 2).reshape(len(words), -1)


def _strips_of_groups(by_group: jax.Array, coding: Coding) -> jax.Array:
    repeated = by_group[..., jnp.arange(0, coding.depth, stored_group(coding)) // coding.group]
    strips = repeated.reshape(-1, STRIP, repeated.shape[-1]).swapaxes(1, 2)
    return strips.reshape(len(strips), -1).view(CODES_DTYPE)


@jax.jit
def pack(stored: FourBit, onto: jax.Array | None) -> jax.Array:
    """The parts that `stored` lacks are those of `onto`, or else zeros."""
    coding, parts = stored.coding, (stored.weight, stored.scales, stored.zeros)
    outputs = next(part.shape[:-1] for part in parts if part is not None)
    starts = Kind.of(coding).starts(coding.depth)
    shape = math.prod(outputs) // STRIP, pl.cdiv(starts[-1], PANEL) * PANEL // CODES_DTYPE.itemsize
    strips = jnp.zeros(shape, CODES_DTYPE) if onto is None else onto.reshape(shape)
    for part, start in zip(parts, starts, strict=False):
        if part is not None:
            words = (_strips_of_groups if start else _strips_of_codes)(part, coding)
            strips = lax.dynamic_update_slice_in_dim(strips, words, start // CODES_DTYPE.itemsize, axis=1)
    return strips.reshape(*outputs, -1)


def _fma(*operands: Word) -> Word:
    """An A100 has no other arithmetic in bfloat16."""
    return ptx("fma.rn.bf16x2 $0, $1, $2, $3;", *operands, results=1)[0]


def _pair_bits(word: Word, kind: str, pair: int, onto: Word) -> Word:
    masks = Counter[int]()
    for target, place in zip(_BITS[kind][0], _BITS[kind][pair], strict=True):
        masks[target - place] += 1 << target
    for shift, mask in masks.items():
        moved = (arith.shli if shift > 0 else arith.shrui)(word, constant(abs(shift)))
        (onto,) = ptx("lop3.b32 $0, $1, $2, $3, 0xEA;", moved, twice(mask), onto, results=1)  # a & b | c
    return onto


def expand(kind: str, pairs: Sequence[int], word: Word, scale: Word, zero: Word | None = None) -> list[Word]:
    """While lowering: these pairs of a word, with the bits of `four_bit.expanded`.

    The first of two FMAs is exact. It takes 128 + zero from 128 + code, or mends an E2M1's exponent.
    """
    if kind == "int4":
        negated = arith.muli(constant(MIDDLE) if zero is None else zero, twice(1))
        onto, first, shift = twice(_PLUS_128), (twice(_ONE), arith.addi(negated, twice(_MINUS_128))), 0
    else:
        onto, first, shift = twice(0), (twice(_TWO_TO_126), twice(0)), 7
    scales = arith.muli(scale, twice(1 << shift))
    return [_fma(_fma(_pair_bits(word, kind, i, onto), *first), scales, twice(_MINUS_ZERO)) for i in pairs]
