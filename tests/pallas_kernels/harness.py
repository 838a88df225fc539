"""Drives a backend's attention the way an engine would, from plain arrays."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.adapters import Adapters
from pallas_kernels.backend import Projected, Projection
from pallas_kernels.hopper import Hopper
from pallas_kernels.mosaic import Card, Mosaic
from pallas_kernels.mosaic.problem import BLOCK_FP8
from pallas_kernels.options import compiler_options
from pallas_kernels.portable import Portable
from pallas_kernels.quantize import BLOCK_INPUTS, BLOCK_OUTPUTS, Quantizer
from pallas_kernels.spans import Spans

GPU_BACKENDS = [
    pytest.param("hopper", marks=[pytest.mark.hopper, pytest.mark.gpu_core]),
    pytest.param("mosaic", marks=pytest.mark.gpu_mosaic),
]


def backend_named(name):
    device = jax.devices()[0]
    if name == "portable":
        return Portable(device.platform == "cpu")
    return Hopper(device.core_count) if name == "hopper" else Mosaic(Card.of(device))


def jit(function, early_start=False):
    return jax.jit(function, compiler_options=compiler_options(jax.default_backend(), early_start))


def shaped(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def kernels_lowered(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu")


def normal(seed, *shape, scale=1.0, dtype=jnp.bfloat16):
    return (np.random.default_rng(seed).standard_normal(shape, np.float32) * scale).astype(dtype)


def projection(seed, width, depth, dtype, bias=False, zero_point=False):
    """Not packed. An 8-bit weight spans its type's range, and its scales bring the outputs near 1."""
    if dtype == BLOCK_FP8:
        plain = projection(seed, width, depth, jnp.float8_e4m3fn, bias)
        blocks = -(-width // BLOCK_OUTPUTS), -(-depth // BLOCK_INPUTS)
        scale = np.random.default_rng(seed + 2).uniform(0.2, 3, blocks).astype(np.float32) / (40 * depth**0.5)
        return plain._replace(scale=scale.repeat(BLOCK_OUTPUTS, axis=0)[:width])
    biases = normal(seed + 1, width) if bias else None
    if jnp.dtype(dtype).itemsize > 1:
        return Projection(normal(seed, width, depth, scale=depth**-0.5, dtype=dtype), biases)
    weight = normal(seed, width, depth, scale=40, dtype=np.float32).clip(-128, 127).astype(dtype)
    scale = np.random.default_rng(seed).uniform(0.5, 2, width).astype(np.float32) / (40 * depth**0.5)
    return Projection(weight, biases, scale, weight.sum(1, np.int32) if zero_point else None)


def packed(backend, projection):
    weight, _, scale, _ = projection
    in_blocks = scale is not None and scale.ndim == weight.ndim
    return projection._replace(
        weight=backend.pack(weight), scale=backend.pack_scales(scale) if in_blocks else scale
    )


def packed_type(backend, dtype, *shape):
    """`shape` ends with the outputs and the inputs."""
    *outputs, depth = shape
    if dtype == BLOCK_FP8:
        dtype, outputs = jnp.float8_e4m3fn, (*outputs, -(-depth // BLOCK_INPUTS))
    scale = None if dtype == "bfloat16" else shaped(*outputs, dtype="float32")
    return jax.eval_shape(partial(packed, backend), Projection(shaped(*shape, dtype=dtype), scale=scale))


def quantizer_for(dtype):
    if dtype == BLOCK_FP8:
        return Quantizer(jnp.float8_e4m3fn, in_blocks=True)
    return None if dtype == "bfloat16" else Quantizer(jnp.dtype(dtype))


def adapters(seed, width, depth, slots, rank):
    """They add about as much as a `projection` gives."""
    a, b = (
        normal(seed, slots, rank, depth, scale=depth**-0.5),
        normal(seed + 1, slots, width, rank, scale=rank**-0.5),
    )
    return Adapters(a, b, np.linspace(0.5, 2, slots, dtype=np.float32))


def adapter_types(width, depth, slots, rank):
    return Adapters(shaped(slots, rank, depth), shaped(slots, width, rank), shaped(slots, dtype="float32"))


def expert_layer(backend, routing, quantizer=None, activation="silu", multiplier=1.0):
    """It gives all that it makes on the way."""

    def layer(x, logits, weights, live):
        def operand(x, live):
            return backend.quantize(x, quantizer, live) if quantizer else x

        (gate, up, down), routes, first = weights, backend.route(logits, routing, live), operand(x, live)
        wide = backend.expert_swiglu(first, gate, up, routes, x.dtype, activation)
        second = operand(wide, live * routing.k)
        results = backend.expert_linear(second, down, routes, x.dtype)
        combined, total = (backend.combine(results, routes.weights, live, multiplier, to) for to in (None, x))
        made = {"ids": routes.ids, "weights": routes.weights, "wide": wide, "results": results}
        return made | {"first input": first, "second input": second, "combined": combined, "sum": total}

    return layer


def expert_types(backend, rows, routing, hidden, width, dtype):
    """Of what an `expert_layer` takes."""
    experts = partial(packed_type, backend, dtype, routing.experts)
    weights = experts(width, hidden), experts(width, hidden), experts(hidden, width)
    return (
        shaped(rows, hidden),
        shaped(rows, routing.experts, dtype="float32"),
        weights,
        shaped(dtype="int32"),
    )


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
    def step(qkv, rope, slots, kv, table, spans, shared=None, sinks=None):
        plan = backend.plan_attention(spans, len(qkv), heads, max_length, decode_only, shared)
        q, kv = backend.rotate_and_store(
            Projected(qkv.reshape(len(qkv), -1, heads.dim), rope), slots, kv, heads
        )
        return backend.attention(q, kv, table, plan, heads, sinks).reshape(len(qkv), -1), kv

    return step


@cache
def _compiled_step(*args):
    return jit(attention_step(*args))


def lay_out(backend, rows, decodes, chunks):
    """A step's spans and, for each, its sequence, its positions and its rows."""
    fields, row, places = np.zeros((4, 8 if chunks else rows), np.int32), 0, []
    for i, (sequence, start, end) in enumerate([(s, at, at + 1) for s, at in decodes] + list(chunks)):
        row += -row % backend.chunk_alignment if i >= len(decodes) else 0
        fields[:, i] = sequence, row, start, end - start
        places.append((sequence, np.arange(start, end), slice(row, row + end - start)))
        row += end - start
    return Spans(*fields, np.int32(len(decodes))), places


class PagedSequences:
    """Several sequences' projections, and a cache with shuffled pages that starts full of stale values."""

    def __init__(self, backend, heads, sequences, page_size, sinks=None):
        self.sinks = sinks
        self.backend, self.heads, self.sequences, self.page_size = backend, heads, sequences, page_size
        self.max_length, dtype = max(map(len, sequences)), sequences[0].dtype
        pages = len(sequences) * -(-self.max_length // page_size)
        self.table = np.random.default_rng(0).permutation(pages).astype(np.int32).reshape(len(sequences), -1)
        kind = backend.cache_type(pages, page_size, heads, dtype)
        self.cache = normal(1, *kind.shape, scale=100, dtype=dtype).view(kind.dtype)
        self.rope = rope_rows(self.max_length, heads.dim, dtype)

    def run(self, rows, decodes=(), chunks=()):
        """Decodes are (sequence, position) and chunks (sequence, start, end). Returns each one's output."""
        spans, places = lay_out(self.backend, rows, decodes, chunks)
        qkv = np.full((rows, self.sequences[0].shape[1]), np.nan, self.rope.dtype)
        rope, slots = np.zeros((rows, self.heads.dim), self.rope.dtype), np.full(rows, -1, np.int32)
        for sequence, at, here in places:
            qkv[here], rope[here] = self.sequences[sequence][at], self.rope[at]
            slots[here] = self.table[sequence, at // self.page_size] * self.page_size + at % self.page_size
        step = _compiled_step(self.backend, self.heads, self.max_length, not chunks)
        out, self.cache = step(qkv, rope, slots, self.cache, self.table, spans, None, self.sinks)
        return [np.asarray(out)[here] for *_, here in places]
