"""A layer: a mixer, in which rows meet, and a feed-forward part, which takes each row alone."""

import jax
from flax import nnx

from jaxinfer.models.attention import Attention, StepContext
from jaxinfer.models.config import LayerConfig, ModelConfig
from jaxinfer.models.layers import Build, RMSNorm
from jaxinfer.models.mlp import MLP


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
