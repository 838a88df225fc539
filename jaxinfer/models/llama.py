"""The Llama decoder as Flax NNX modules. A parameter's path is its Hugging Face name."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxinfer.models.config import ModelConfig
from pallas_kernels.backend import Backend, Heads

VOCAB_MULTIPLE = 128  # the embedding and the head get zero rows up to this, so that tiles divide them


def attention_heads(config: ModelConfig) -> Heads:
    return Heads(config.num_heads, config.num_kv_heads, config.head_dim)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StepContext:
    """What every layer of a step needs to know about its rows."""

    live: jax.Array  # rows from here on are padding
    rope: jax.Array
    slots: jax.Array  # where each row's K and V go
    plan: Any  # the backend's attention work


class Matrix(nnx.Module):
    """A weight in the backend's layout. Its owner applies it, since one kernel often takes several."""

    def __init__(self, rows: int, columns: int, dtype: DTypeLike, backend: Backend) -> None:
        self.weight = nnx.Param(backend.pack(jnp.zeros((rows, columns), dtype)))


class Embedding(Matrix):
    def __init__(self, config: ModelConfig, dtype: DTypeLike, backend: Backend) -> None:
        super().__init__(
            config.vocab_size + -config.vocab_size % VOCAB_MULTIPLE, config.hidden_size, dtype, backend
        )
        self.backend, self.vocab_size = backend, config.vocab_size

    def __call__(self, token_ids: jax.Array) -> jax.Array:
        return self.backend.embed(self.weight[...], token_ids)

    def logits(self, hidden: jax.Array, live: jax.Array) -> jax.Array:
        return self.backend.linear(hidden, [self.weight[...]], live, jnp.float32)[:, : self.vocab_size]


class AddRMSNorm(nnx.Module):
    def __init__(self, config: ModelConfig, dtype: DTypeLike, backend: Backend) -> None:
        self.weight = nnx.Param(jnp.ones(config.hidden_size, dtype))
        self.backend, self.eps = backend, config.rms_norm_eps

    def __call__(self, x: jax.Array, residual: jax.Array, live: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.backend.add_rms_norm(x, residual, self.weight[...], self.eps, live)


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, dtype: DTypeLike, backend: Backend) -> None:
        self.backend, self.heads = backend, attention_heads(config)
        query_width, kv_width = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        self.q_proj = Matrix(query_width, config.hidden_size, dtype, backend)
        self.k_proj = Matrix(kv_width, config.hidden_size, dtype, backend)
        self.v_proj = Matrix(kv_width, config.hidden_size, dtype, backend)
        self.o_proj = Matrix(config.hidden_size, query_width, dtype, backend)

    def __call__(
        self, x: jax.Array, cache: jax.Array, page_table: jax.Array, step: StepContext
    ) -> tuple[jax.Array, jax.Array]:
        weights = [part.weight[...] for part in (self.q_proj, self.k_proj, self.v_proj)]
        qkv = self.backend.linear(x, weights, step.live, x.dtype)
        out, cache = self.backend.attention(
            qkv, step.rope, step.slots, cache, page_table, step.plan, self.heads
        )
        return self.backend.linear(out, [self.o_proj.weight[...]], step.live, x.dtype), cache


class MLP(nnx.Module):
    def __init__(self, config: ModelConfig, dtype: DTypeLike, backend: Backend) -> None:
        self.backend = backend
        self.gate_proj = Matrix(config.intermediate_size, config.hidden_size, dtype, backend)
        self.up_proj = Matrix(config.intermediate_size, config.hidden_size, dtype, backend)
        self.down_proj = Matrix(config.hidden_size, config.intermediate_size, dtype, backend)

    def __call__(self, x: jax.Array, live: jax.Array) -> jax.Array:
        wide = self.backend.swiglu(x, self.gate_proj.weight[...], self.up_proj.weight[...], live)
        return self.backend.linear(wide, [self.down_proj.weight[...]], live, x.dtype)


class DecoderLayer(nnx.Module):
    def __init__(self, config: ModelConfig, dtype: DTypeLike, backend: Backend) -> None:
        self.input_layernorm = AddRMSNorm(config, dtype, backend)
        self.self_attn = Attention(config, dtype, backend)
        self.post_attention_layernorm = AddRMSNorm(config, dtype, backend)
        self.mlp = MLP(config, dtype, backend)

    def __call__(
        self, x: jax.Array, residual: jax.Array, cache: jax.Array, page_table: jax.Array, step: StepContext
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The hidden state is `x + residual`. The next norm adds them, which saves a pass over memory."""
        x, residual = self.input_layernorm(x, residual, step.live)
        x, cache = self.self_attn(x, cache, page_table, step)
        x, residual = self.post_attention_layernorm(x, residual, step.live)
        return self.mlp(x, step.live), residual, cache
