"""What every backend offers. `reference.py` says what each op computes.

A row of an output depends on the same row of the inputs alone, bit for bit. Rows from `live` on are
padding: they may hold anything, NaN included, and an op may leave anything in them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import jax
from jax.typing import DTypeLike

from pallas_kernels.spans import Spans


@dataclass(frozen=True)
class Heads:
    query: int
    kv: int
    dim: int

    @property
    def group(self) -> int:
        return self.query // self.kv


class Backend(Protocol):
    name: ClassVar[str]
    chunk_alignment: ClassVar[int]  # a span that is not a decode row starts at a multiple of this

    def pack(self, weight: jax.Array) -> jax.Array:
        """An `[out, in]` weight in the layout that the ops below take."""

    def embed(self, weight: jax.Array, ids: jax.Array) -> jax.Array:
        """Rows of a packed weight."""

    def linear(
        self, x: jax.Array, weights: Sequence[jax.Array], live: jax.Array, out_dtype: DTypeLike
    ) -> jax.Array:
        """`x` times each packed weight, side by side."""

    def swiglu(self, x: jax.Array, gate: jax.Array, up: jax.Array, live: jax.Array) -> jax.Array: ...

    def add_rms_norm(
        self, x: jax.Array, residual: jax.Array, weight: jax.Array, eps: float, live: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The norm of `x + residual`, and that sum."""

    def cache_type(self, pages: int, page_size: int, heads: Heads, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        """One layer's KV cache, which must start as zeros."""

    def plan_attention(
        self, spans: Spans, rows: int, heads: Heads, max_length: int, decode_only: bool
    ) -> Any:
        """The work list that all layers of a step share."""

    def attention(
        self,
        qkv: jax.Array,
        rope: jax.Array,
        slots: jax.Array,
        cache: jax.Array,
        page_table: jax.Array,
        plan: Any,
        heads: Heads,
    ) -> tuple[jax.Array, jax.Array]:
        """Rotate, store each row's K and V in its slot (nowhere if negative), and attend causally.

        Returns `[rows, heads.query * heads.dim]` and the cache.
        """
