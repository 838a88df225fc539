"""Pallas Mosaic GPU kernels for the H100 and H200: bfloat16 activations, and 16-bit or 8-bit weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.backend import Heads, Projection, SharedRange, State
from pallas_kernels.hopper.attention_gradients import PAGE, attention_gradients
from pallas_kernels.hopper.common import ROW_GROUP
from pallas_kernels.hopper.decode_attention import attend_ranges, decode_attention
from pallas_kernels.hopper.decode_plan import DecodePlan, plan_decode
from pallas_kernels.hopper.fold import normalise
from pallas_kernels.hopper.matmul import matmul
from pallas_kernels.hopper.norm import quantize, rms_norm
from pallas_kernels.hopper.online_softmax import BLOCK
from pallas_kernels.hopper.prefill_attention import plan_prefill, prefill_attention
from pallas_kernels.hopper.rotary import rotate_and_store
from pallas_kernels.hopper.shared_attention import Placed, attend_shared, place_shared
from pallas_kernels.hopper.shared_plan import SharedReads, SharedSizes
from pallas_kernels.hopper.tiles import FP8_SUM_LENGTH, Problem, estimated_us, tiles_for
from pallas_kernels.quantize import Quantized, Rows
from pallas_kernels.spans import KeyRanges, Spans

Plan = tuple[Placed | None, DecodePlan | None, jax.Array | None]
EARLY_START_US = 10  # if its MLP's last matmul takes this long, a layer outlasts the launches of its kernels


@dataclass(frozen=True)
class Hopper:
    sms: int

    name: ClassVar[str] = "hopper"
    chunk_alignment: ClassVar[int] = ROW_GROUP
    shared_block: ClassVar[int] = BLOCK
    tree_page: ClassVar[int] = PAGE
    opaque: ClassVar[bool] = True

    # These ops need no tuning, so the kernels' own functions serve.
    quantize = staticmethod(quantize)
    rms_norm = staticmethod(rms_norm)
    rotate_and_store = staticmethod(rotate_and_store)
    normalise = staticmethod(normalise)
    attention_gradients = staticmethod(attention_gradients)

    def starts_early(self, rows: int, down_weight: jax.ShapeDtypeStruct) -> bool:
        (width, depth), dtype = down_weight.shape, down_weight.dtype
        problem = Problem(rows, (width,), depth, dtype=dtype.name)
        return estimated_us(problem, tiles_for(problem, self.sms), self.sms) >= EARLY_START_US

    def pack(self, weight: jax.Array) -> jax.Array:
        """Pads an 8-bit operand's depth to whole FP8 sums. Quantised rows go through it too, to match."""
        spare = -weight.shape[1] % FP8_SUM_LENGTH if weight.dtype.itemsize == 1 else 0
        return jnp.pad(weight, [(0, 0), (0, spare)]) if spare else weight

    def embed(self, weight: jax.Array, ids: jax.Array) -> jax.Array:
        return weight.at[ids].get(mode="clip")

    def _matmul(
        self,
        x: Rows,
        projections: Sequence[Projection],
        live: jax.Array,
        out_dtype: DTypeLike,
        gated: bool,
        **options: Any,
    ) -> jax.Array:
        if isinstance(x, Quantized):
            x = x._replace(values=self.pack(x.values))
        values, widths = jax.tree.leaves(x)[0], tuple(len(p.weight) for p in projections)
        rows, depth = values.shape
        problem = Problem(rows, widths, depth, gated, jnp.dtype(out_dtype).itemsize, values.dtype.name)
        tiles = tiles_for(problem, self.sms)
        return matmul(
            x, projections, live, tiles=tiles, sms=self.sms, gated=gated, out_dtype=out_dtype, **options
        )

    def linear(
        self,
        x: Rows,
        projections: Sequence[Projection],
        live: jax.Array,
        out_dtype: DTypeLike,
        multiplier: float = 1.0,
    ) -> jax.Array:
        return self._matmul(x, projections, live, out_dtype, gated=False, multiplier=multiplier)

    def add_linear(
        self, onto: jax.Array, x: Rows, projection: Projection, live: jax.Array, multiplier: float = 1.0
    ) -> jax.Array:
        return self._matmul(x, [projection], live, onto.dtype, gated=False, multiplier=multiplier, onto=onto)

    def swiglu(
        self, x: Rows, gate: Projection, up: Projection, live: jax.Array, out_dtype: DTypeLike
    ) -> jax.Array:
        return self._matmul(x, [gate, up], live, out_dtype, gated=True)

    def cache_type(self, pages: int, page_size: int, heads: Heads, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((pages, 2, heads.kv, page_size, heads.dim), dtype)

    def plan_sharing(
        self, ranges: Sequence[SharedRange], lowest: np.ndarray, rows: int, heads: Heads, max_length: int
    ) -> SharedReads:
        return SharedReads(ranges, lowest, SharedSizes(rows, heads, max_length, self.sms))

    def plan_attention(
        self,
        spans: Spans,
        rows: int,
        heads: Heads,
        max_length: int,
        decode_only: bool,
        shared: jax.Array | None = None,
    ) -> Plan:
        chunks = None if decode_only else plan_prefill(spans, rows, heads)
        if spans.decodes is None:
            return None, None, chunks
        front = min(rows, len(spans.row))
        sizes = SharedSizes(front, heads, max_length, self.sms)
        placed = None if shared is None else place_shared(shared, spans, sizes)
        resume = placed.plan.resume if placed else None
        return placed, plan_decode(spans, front, max_length, heads, self.sms, resume=resume), chunks

    def attention(
        self, q: jax.Array, cache: jax.Array, page_table: jax.Array, plan: Plan, heads: Heads
    ) -> jax.Array:
        placed, decodes, chunks = plan
        out = None if chunks is None else prefill_attention(q, cache, page_table, chunks, heads, self.sms)
        if decodes is None:
            assert out is not None
            return out
        shared = attend_shared(q, cache, page_table, placed) if placed else None
        return decode_attention(q, cache, page_table, decodes, heads, self.sms, into=out, shared=shared)

    def attend_ranges(
        self, q: jax.Array, cache: jax.Array, page_table: jax.Array, ranges: KeyRanges, heads: Heads
    ) -> State:
        return attend_ranges(q, cache, page_table, ranges, heads, self.sms)
