"""The jitted parts of a step: from who runs, through the layers, to the final hidden states and logits."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxinfer.models.config import ModelConfig
from jaxinfer.models.llama import StepContext, attention_heads
from jaxinfer.models.parts import ModelParts
from pallas_kernels.backend import Backend
from pallas_kernels.spans import Spans

Arrays = Sequence[jax.Array]


class Targets(NamedTuple):
    """For each row of logits, the token that it predicts. Padding has a negative seat."""

    seat: jax.Array
    position: jax.Array


class States(NamedTuple):
    """The last step's rows, in buffers of one size, so that the head needs no program for each step size."""

    hidden: jax.Array  # as bits, which a CPU can update in place
    seat: jax.Array
    position: jax.Array


class Forward:
    def __init__(
        self, config: ModelConfig, dtype: np.dtype, backend: Backend, page_size: int, max_length: int
    ) -> None:
        self.parts = ModelParts(config, dtype, backend)
        self._backend, self._heads, self._dtype = backend, attention_heads(config), dtype
        self._page_size, self._max_length = page_size, max_length
        self._layer = jax.jit(lambda weights, *args: self.parts.layer.bind(weights)(*args))  # traced once

    def begin(
        self,
        computed: jax.Array,
        tokens: jax.Array,
        pages: jax.Array,
        embedding: Arrays,
        rope: jax.Array,
        batch: jax.Array,
        *,
        rows: int,
        decode_only: bool,
    ) -> tuple[jax.Array, jax.Array, jax.Array, StepContext, Targets]:
        """`batch` is the number of decodes, then each chunk's seat, first row and size."""
        seat, first_row, count = batch[1:].reshape(3, -1)
        spans = Spans(seat, first_row, computed[seat, 0], count, batch[0])
        row = jnp.arange(rows)
        span = row if decode_only else ((first_row <= row[:, None]) & (count > 0)).sum(1) - 1
        offset = row - first_row[span]
        real = offset < count[span]
        owner, position = seat[span], jnp.where(real, spans.position[span] + offset, 0)
        slots = pages[owner, position // self._page_size] * self._page_size + position % self._page_size
        context = StepContext(
            live=(first_row + count).max(),
            rope=rope[position].view(self._dtype),
            slots=jnp.where(real, slots, -1),
            plan=self._backend.plan_attention(spans, rows, self._heads, self._max_length, decode_only),
        )
        x = self.parts.embedding.bind(embedding)(tokens[owner, position])
        return computed.at[seat, 0].add(count), x, jnp.zeros_like(x), context, Targets(owner, position + 1)

    def layers(
        self,
        caches: Arrays,
        x: jax.Array,
        residual: jax.Array,
        weights: Sequence[Arrays],
        pages: jax.Array,
        context: StepContext,
    ) -> tuple[list[jax.Array], jax.Array, jax.Array]:
        updated = []
        for layer_weights, cache in zip(weights, caches, strict=True):
            x, residual, cache = self._layer(layer_weights, x, residual, cache, pages, context)
            updated.append(cache)
        return updated, x, residual

    def finish(
        self,
        states: States,
        x: jax.Array,
        residual: jax.Array,
        norm: Arrays,
        live: jax.Array,
        targets: Targets,
    ) -> States:
        hidden, _ = self.parts.norm.bind(norm)(x, residual, live)
        new = hidden.view(states.hidden.dtype), *targets
        return States(
            *(lax.dynamic_update_slice_in_dim(*pair, 0, 0) for pair in zip(states, new, strict=True))
        )

    def head(self, states: States, head: Arrays, rows: jax.Array) -> tuple[jax.Array, Targets]:
        """Logits for the chosen rows. Negative ones, which come last, are padding."""
        hidden, seat, position = (field.at[jnp.maximum(rows, 0)].get(mode="clip") for field in states)
        logits = self.parts.embedding.bind(head).logits(hidden.view(self._dtype), (rows >= 0).sum())
        return logits, Targets(jnp.where(rows < 0, -1, seat), position)
