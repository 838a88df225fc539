"""The one decoder layer that Llama, Mistral, Qwen and Granite share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxinfer.models.config import LayerConfig, ModelConfig
from jaxinfer.models.layers import Build, Linear, RMSNorm, side_by_side
from pallas_kernels.backend import HeadNorm, Heads, Projected
from pallas_kernels.kv_cache import rotate, store
from pallas_kernels.quantize import Rows


def attention_heads(config: ModelConfig, shards: int = 1, window: int | None = None) -> Heads:
    """One shard's."""
    query, kv = config.num_heads // shards, config.num_kv_heads // shards
    return Heads(query, kv, config.head_dim, window, config.attention_multiplier)


class StepContext(NamedTuple):
    """What every layer of a step needs to know about its rows."""

    live: jax.Array  # rows from here on are padding
    rope: jax.Array
    slots: jax.Array  # where each row's K and V go
    plans: dict[int, Any]  # the attention work for each window, where 0 is none


def _head_norm(norm: RMSNorm | None) -> HeadNorm | None:
    return HeadNorm(norm.weight[...], norm.eps) if norm else None


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, layer: LayerConfig, build: Build, input_width: int) -> None:
        self.build, self.heads = build, attention_heads(config, build.shards, layer.window)
        self.width, kv_width = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        self.q_proj, self.k_proj, self.v_proj = (
            Linear((width, input_width), build, layer.qkv, config.qkv_bias, multiple=1)
            for width in (self.width, kv_width, kv_width)
        )
        self.q_norm, self.k_norm = (
            RMSNorm(config.head_dim, config.rms_norm_eps, build) if config.qk_norm else None for _ in "qk"
        )
        shape = config.hidden_size, self.width
        self.o_proj = Linear(shape, build, layer.o, config.o_bias, multiplier=config.residual_multiplier)

    def _by_head(self, linears: list[Linear], x: Rows, live: jax.Array) -> jax.Array:
        projected = side_by_side(linears, x, live)
        return projected.reshape(len(projected), -1, self.heads.dim)

    def remember(self, x: Rows, cache: jax.Array, step: StepContext) -> jax.Array:
        """Stores the rows' K and V, and no more."""
        k, v = jnp.split(self._by_head([self.k_proj, self.v_proj], x, step.live), 2, axis=1)
        return store(rotate(k, step.rope, _head_norm(self.k_norm)), v, step.slots, cache)

    def __call__(
        self, x: Rows, cache: jax.Array, page_table: jax.Array, step: StepContext
    ) -> tuple[jax.Array, jax.Array]:
        """What `o_proj` takes, and the cache."""
        heads, qkv = self.heads, self._by_head([self.q_proj, self.k_proj, self.v_proj], x, step.live)
        projected = Projected(qkv, step.rope, _head_norm(self.q_norm), _head_norm(self.k_norm))
        plan = step.plans[heads.window or 0]
        out, cache = self.build.context.attend(projected, step.slots, cache, page_table, plan, heads)
        return self.build.gather(out.reshape(len(out), -1), self.width), cache


class MLP(nnx.Module):
    def __init__(self, config: ModelConfig, layer: LayerConfig, build: Build) -> None:
        shape = config.intermediate_size, config.hidden_size
        self.gate_proj = Linear(shape, build, layer.gate_up, config.mlp_bias)
        self.up_proj = Linear(shape, build, layer.gate_up, config.mlp_bias)
        self.down_proj = Linear(
            shape[::-1], build, layer.down, config.mlp_bias, multiplier=config.residual_multiplier
        )

    def add_to(self, hidden: jax.Array, x: Rows, live: jax.Array) -> jax.Array:
        gate, build = self.gate_proj, self.gate_proj.build
        wide = build.backend.swiglu(
            gate.operand(x, live), gate.projection, self.up_proj.projection, live, build.dtype
        )
        return self.down_proj.add_to(hidden, build.gather(wide, gate.width), live)


class DecoderLayer(nnx.Module):
    def __init__(self, config: ModelConfig, layer: LayerConfig, build: Build) -> None:
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps, build)
        self.self_attn = Attention(config, layer, build, config.hidden_size)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps, build)
        self.mlp = MLP(config, layer, build)

    def attend(
        self, hidden: jax.Array, cache: jax.Array, page_table: jax.Array, step: StepContext
    ) -> tuple[jax.Array, jax.Array]:
        """The layer's first part, in which rows meet. Returns what `complete` takes, and the cache."""
        normed = self.input_layernorm(hidden, step.live, feeds=self.self_attn.q_proj)
        return self.self_attn(normed, cache, page_table, step)

    def complete(self, hidden: jax.Array, attended: jax.Array, live: jax.Array) -> jax.Array:
        """The rest, which takes each row alone."""
        hidden = self.self_attn.o_proj.add_to(hidden, attended, live)
        normed = self.post_attention_layernorm(hidden, live, feeds=self.mlp.gate_proj)
        return self.mlp.add_to(hidden, normed, live)
