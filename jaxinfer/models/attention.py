"""The mixer that attends to paged keys and values."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxinfer.models.config import LayerConfig, ModelConfig
from jaxinfer.models.layers import Build, Linear, RMSNorm, side_by_side
from jaxinfer.models.state import PagedKV
from pallas_kernels.backend import HeadNorm, Heads, Projected
from pallas_kernels.kv_cache import rotate, store
from pallas_kernels.quantize import Rows


def attention_heads(config: ModelConfig, state: PagedKV, shards: int = 1) -> Heads:
    """One shard's, in the layers that keep this state."""
    query, kv = config.num_heads // shards, state.heads // shards
    return Heads(query, kv, state.dim, state.window, config.attention_multiplier)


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
        self.build, self.heads = build, attention_heads(config, config.state_of(layer), build.shards)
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
