"""The mixer that attends to paged keys and values."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxinfer.models.config import LayerConfig, ModelConfig
from jaxinfer.models.layers import Build, Linear, RMSNorm, Split, side_by_side
from jaxinfer.models.mixing import Mixed, StepContext
from jaxinfer.models.state import PagedKV
from pallas_kernels.backend import HeadNorm, Heads, KVScales, Projected
from pallas_kernels.kv_cache import rotate, scaled, store
from pallas_kernels.quantize import Rows


def attention_heads(config: ModelConfig, state: PagedKV, shards: int = 1) -> Heads:
    """One shard's, in the layers that keep this state."""
    query, kv = config.num_heads // shards, state.heads // shards
    return Heads(query, kv, state.dim, state.window, config.attention_multiplier, config.fp8_kv)


def _head_norm(norm: RMSNorm | None) -> HeadNorm | None:
    return HeadNorm(norm.weight[...], norm.eps, norm.offset) if norm else None


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, layer: LayerConfig, build: Build, input_width: int) -> None:
        state, eps = config.kv_of(layer), config.rms_norm_eps
        self.build, self.heads = build, attention_heads(config, state, build.shards)
        self.width, kv_width = config.num_heads * state.dim, state.heads * state.dim

        def projection(width: int) -> Linear:
            return Linear((width, input_width), build, layer.qkv, config.qkv_bias, multiple=1, unit=state.dim)

        # A checkpoint's q_proj holds the gates too, if there are any, so neither half has that name.
        self.q_proj, self.query_proj, self.gate_proj = (
            projection(self.width) if wanted else None
            for wanted in (not layer.gated, layer.gated, layer.gated)
        )
        self.k_proj = projection(kv_width)
        self.v_proj = None if layer.keys_as_values else projection(kv_width)
        self.norms_span_heads, self.v_norm_eps = config.qk_norm_spans_heads, eps if config.v_norm else None
        self.q_norm, self.k_norm = (
            RMSNorm(width, eps, build, config.norm_offset) if config.qk_norm else None
            for width in ((self.width, kv_width) if self.norms_span_heads else (state.dim, state.dim))
        )
        shape = config.hidden_size, self.width
        self.o_proj = Linear(shape, build, layer.o, config.o_bias, multiplier=config.residual_multiplier)
        self.sinks = Split(jnp.zeros(self.heads.query, build.dtype)) if config.sinks else None
        self.k_scale, self.v_scale = (
            nnx.Param(jnp.ones(1, jnp.float32)) if config.kv_scales else None for _ in range(2)
        )
        rotations, own = config.rotations, config.rotation_of(layer)
        self.rope_start = sum(rotation.width for rotation in rotations[: rotations.index(own)])
        self.rope_end = self.rope_start + own.width

    @property
    def first(self) -> Linear:
        query = self.q_proj or self.query_proj
        assert query
        return query

    @property
    def last(self) -> Linear:
        return self.o_proj

    @property
    def _scales(self) -> KVScales | None:
        """A checkpoint's serve FP8 alone."""
        if self.k_scale is None or self.v_scale is None or not self.heads.fp8:
            return None
        return KVScales(self.k_scale[...], self.v_scale[...])

    def _by_head(self, linears: list[Linear], x: Rows, live: jax.Array) -> jax.Array:
        projected = side_by_side(linears, x, live)
        return projected.reshape(len(projected), -1, self.heads.dim)

    def _projected(self, x: Rows, step: StepContext) -> Projected:
        gates = [self.gate_proj] if self.gate_proj else []
        qkv = self._by_head([self.first, self.k_proj, self.v_proj or self.k_proj, *gates], x, step.live)
        rope = step.rope[:, self.rope_start : self.rope_end]
        if self.norms_span_heads:
            return Projected(self._normed_across_heads(qkv, step.live), rope, scales=self._scales)
        v_norm = HeadNorm(None, self.v_norm_eps) if self.v_norm_eps else None
        return Projected(qkv, rope, _head_norm(self.q_norm), _head_norm(self.k_norm), v_norm, self._scales)

    def _normed_across_heads(self, qkv: jax.Array, live: jax.Array) -> jax.Array:
        """Each shard norms all shards' heads, and keeps its own."""
        build, (query, kv) = self.build, (self.width, self.k_proj.width)
        q, k, v = jnp.split(
            qkv.reshape(len(qkv), -1), [query // build.shards, (query + kv) // build.shards], 1
        )
        assert self.q_norm and self.k_norm
        q = build.own_columns(self.q_norm(build.gather(q, query), live))
        k = build.own_columns(self.k_norm(build.gather(k, kv), live))
        return jnp.hstack([q, k, v]).reshape(qkv.shape)

    def remember(self, x: Rows, cache: jax.Array, step: StepContext) -> jax.Array:
        """Stores the rows' K and V, and no more. It serves draft heads: Llama's or Qwen's layers."""
        assert self.v_proj
        k, v = jnp.split(self._by_head([self.k_proj, self.v_proj], x, step.live), 2, axis=1)
        return store(rotate(k, step.rope, _head_norm(self.k_norm)), v, step.slots, cache, self._scales)

    def __call__(self, x: Rows, cache: jax.Array, page_table: jax.Array, step: StepContext) -> Mixed:
        heads, projected = self.heads, self._projected(x, step)
        plan, sinks = step.plans[heads.window or 0], None if self.sinks is None else self.sinks[...]
        out, cache = self.build.context.attend(projected, step.slots, cache, page_table, plan, heads, sinks)
        out = out.reshape(len(out), -1)
        if projected.scales:
            out = scaled(out, projected.scales.value)
        if self.gate_proj:
            out = self.build.backend.sigmoid_gate(out, projected.qkv.reshape(len(out), -1), step.live)
        return Mixed(self.build.gather(out, self.width), cache)
