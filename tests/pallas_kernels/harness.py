"""Drives a backend's attention the way an engine would, from plain arrays."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.options import compiler_options
from pallas_kernels.spans import Spans


def jit(function):
    return jax.jit(function, compiler_options=compiler_options(jax.default_backend()))


def normal(seed, *shape, scale=1.0, dtype=jnp.bfloat16):
    return (np.random.default_rng(seed).standard_normal(shape, np.float32) * scale).astype(dtype)


def rope_rows(length, dim, dtype):
    angles = np.arange(length)[:, None] * 1e4 ** -np.linspace(0, 1, dim // 2)
    return np.hstack([np.cos(angles), np.sin(angles)]).astype(dtype)


def relative_error(value, exact):
    value, exact = np.asarray(value, np.float64), np.asarray(exact, np.float64)
    return np.linalg.norm(value - exact) / np.linalg.norm(exact)


def same_bits(a, b):
    a, b = np.asarray(a), np.asarray(b)
    return a.shape == b.shape and a.tobytes() == b.tobytes()


def attention_step(backend, heads, max_length, decode_only):
    def step(qkv, rope, slots, kv, table, spans):
        plan = backend.plan_attention(spans, len(qkv), heads, max_length, decode_only)
        return backend.attention(qkv, rope, slots, kv, table, plan, heads)

    return step


@cache
def _compiled_step(*args):
    return jit(attention_step(*args))


class PagedSequences:
    """Several sequences' projections, and a cache with shuffled pages that starts full of stale values."""

    def __init__(self, backend, heads, sequences, page_size):
        self.backend, self.heads, self.sequences, self.page_size = backend, heads, sequences, page_size
        self.max_length, dtype = max(map(len, sequences)), sequences[0].dtype
        pages = len(sequences) * -(-self.max_length // page_size)
        self.table = np.random.default_rng(0).permutation(pages).astype(np.int32).reshape(len(sequences), -1)
        kind = backend.cache_type(pages, page_size, heads, dtype)
        self.cache = normal(1, *kind.shape, scale=100, dtype=dtype).view(kind.dtype)
        self.rope = rope_rows(self.max_length, heads.dim, dtype)

    def run(self, rows, decodes=(), chunks=()):
        """Decodes are (sequence, position) and chunks (sequence, start, end). Returns each one's output."""
        work = [(sequence, at, at + 1) for sequence, at in decodes] + list(chunks)
        qkv = np.full((rows, self.sequences[0].shape[1]), np.nan, self.rope.dtype)
        rope, slots = np.zeros((rows, self.heads.dim), self.rope.dtype), np.full(rows, -1, np.int32)
        fields, row = np.zeros((4, 8 if chunks else rows), np.int32), 0
        for i, (sequence, start, end) in enumerate(work):
            row += -row % self.backend.chunk_alignment if i >= len(decodes) else 0
            at, here = np.arange(start, end), slice(row, row + end - start)
            qkv[here], rope[here] = self.sequences[sequence][at], self.rope[at]
            slots[here] = self.table[sequence, at // self.page_size] * self.page_size + at % self.page_size
            fields[:, i] = sequence, row, start, end - start
            row = here.stop
        step = _compiled_step(self.backend, self.heads, self.max_length, not chunks)
        out, self.cache = step(
            qkv, rope, slots, self.cache, self.table, Spans(*fields, np.int32(len(decodes)))
        )
        return [np.asarray(out)[row : row + count] for _, row, _, count in fields.T[: len(work)]]
