"""A layer: a mixer, in which rows meet, and a feed-forward part, which takes each row alone."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxinfer.models.attention import Attention, StepContext
from jaxinfer.models.config import LayerConfig, ModelConfig
from jaxinfer.models.layers import Build, Linear, RMSNorm
from jaxinfer.models.mlp import MLP
from pallas_kernels.quantize import Rows


class Block(Protocol):
    """Its call stops before its last linear layer, whose kernel can also add to the hidden state."""

    @property
    def first(self) -> Linear:
        """Says how its input is quantised."""

    @property
    def last(self) -> Linear: ...


class Mixer(Block, Protocol):
    def __call__(
        self, x: Rows, state: Any, page_table: jax.Array, step: StepContext, /
    ) -> tuple[jax.Array, Any]:
        """What `last` takes, and the layer's state with these rows in it."""


class FeedForward(Block, Protocol):
    def __call__(self, x: Rows, live: jax.Array, /) -> jax.Array:
        """What `last` takes."""


class DecoderLayer(nnx.Module):
    def __init__(self, config: ModelConfig, layer: LayerConfig, build: Build) -> None:
        self.self_attn: Mixer = Attention(config, layer, build, config.hidden_size)
        self.mlp: FeedForward = MLP(config, layer, build)
        self.norms = nnx.static(config.norms)
        for name in filter(None, config.norms):
            setattr(self, name, RMSNorm(config.hidden_size, config.rms_norm_eps, build, config.norm_offset))
        self.layer_scalar = nnx.Param(jnp.ones(1, build.dtype)) if config.layer_scalar else None

    def mix(
        self, hidden: jax.Array, state: Any, page_table: jax.Array, step: StepContext
    ) -> tuple[jax.Array, Any]:
        """The layer's first part. Returns what `complete` takes, and the state."""
        x = self._enter(self.self_attn, self.norms.before_mixer, hidden, step.live)
        return self.self_attn(x, state, page_table, step)

    def complete(self, hidden: jax.Array, mixed: jax.Array, live: jax.Array) -> jax.Array:
        """The rest, which takes each row alone."""
        hidden = self._leave(self.self_attn, self.norms.after_mixer, hidden, mixed, live)
        wide = self.mlp(self._enter(self.mlp, self.norms.before_feed_forward, hidden, live), live)
        # transformers keeps the scalar as a buffer, which is not trained.
        scale = None if self.layer_scalar is None else lax.stop_gradient(self.layer_scalar[...])
        return self._leave(self.mlp, self.norms.after_feed_forward, hidden, wide, live, scale)

    def _enter(self, block: Block, norm: str | None, hidden: jax.Array, live: jax.Array) -> Rows:
        return getattr(self, norm)(hidden, live, feeds=block.first) if norm else hidden

    def _leave(
        self,
        block: Block,
        norm: str | None,
        hidden: jax.Array,
        x: jax.Array,
        live: jax.Array,
        scale: jax.Array | None = None,
    ) -> jax.Array:
        if norm:
            return getattr(self, norm).add_to(hidden, block.last(x, live), live, scale)
        assert scale is None, "only a norm's kernel scales the sum"
        return block.last.add_to(hidden, x, live)
