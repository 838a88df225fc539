"""Pallas Mosaic GPU kernels for the H100 and H200, in bfloat16."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.backend import Heads
from pallas_kernels.hopper.common import ROW_GROUP
from pallas_kernels.hopper.decode_attention import DecodePlan, decode_attention, plan_decode
from pallas_kernels.hopper.matmul import matmul
from pallas_kernels.hopper.norm import add_rms_norm
from pallas_kernels.hopper.prefill_attention import plan_prefill, prefill_attention
from pallas_kernels.hopper.tiles import Problem, tiles_for
from pallas_kernels.kv_cache import rotate_and_store
from pallas_kernels.spans import Spans

Plan = tuple[DecodePlan, jax.Array | None]


@dataclass(frozen=True)
class Hopper:
    sms: int

    name: ClassVar[str] = "hopper"
    chunk_alignment: ClassVar[int] = ROW_GROUP

    def pack(self, weight: jax.Array) -> jax.Array:
        return weight

    def embed(self, weight: jax.Array, ids: jax.Array) -> jax.Array:
        return weight.at[ids].get(mode="clip")

    def _matmul(
        self, x: jax.Array, weights: Sequence[jax.Array], live: jax.Array, out_dtype: DTypeLike, gated: bool
    ) -> jax.Array:
        problem = Problem(len(x), tuple(map(len, weights)), x.shape[1], gated, jnp.dtype(out_dtype).itemsize)
        tiles = tiles_for(problem, self.sms)
        return matmul(x, weights, live, tiles=tiles, sms=self.sms, gated=gated, out_dtype=out_dtype)

    def linear(
        self, x: jax.Array, weights: Sequence[jax.Array], live: jax.Array, out_dtype: DTypeLike
    ) -> jax.Array:
        return self._matmul(x, weights, live, out_dtype, gated=False)

    def swiglu(self, x: jax.Array, gate: jax.Array, up: jax.Array, live: jax.Array) -> jax.Array:
        return self._matmul(x, [gate, up], live, x.dtype, gated=True)

    def add_rms_norm(
        self, x: jax.Array, residual: jax.Array, weight: jax.Array, eps: float, live: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        return add_rms_norm(x, residual, weight, eps, live)

    def cache_type(self, pages: int, page_size: int, heads: Heads, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((pages, 2, heads.kv, page_size, heads.dim), dtype)

    def plan_attention(
        self, spans: Spans, rows: int, heads: Heads, max_length: int, decode_only: bool
    ) -> Plan:
        decodes = plan_decode(spans, min(rows, len(spans.row)), max_length, heads, self.sms)
        return decodes, None if decode_only else plan_prefill(spans, rows, heads)

    def attention(
        self,
        qkv: jax.Array,
        rope: jax.Array,
        slots: jax.Array,
        cache: jax.Array,
        page_table: jax.Array,
        plan: Plan,
        heads: Heads,
    ) -> tuple[jax.Array, jax.Array]:
        q, cache = rotate_and_store(qkv, rope, slots, cache, heads)
        decodes, chunks = plan
        front = len(decodes.parts)
        out = decode_attention(q[:front], cache, page_table, decodes, heads, self.sms)
        if chunks is not None:
            chunked = prefill_attention(q, cache, page_table, chunks, heads, self.sms)
            rows = jnp.where(decodes.parts[:, 1] > 0, jnp.arange(front), len(q))
            out = chunked.at[rows].set(out, mode="drop", unique_indices=True)
        return out.reshape(len(q), -1), cache
