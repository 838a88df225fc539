"""The jitted parts of a step: from who runs, through the layers, to the final hidden states and logits."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfer.models.config import LayerConfig, ModelConfig
from jaxinfer.models.layers import Build
from jaxinfer.models.llama import StepContext, attention_heads
from jaxinfer.models.parts import ModelParts
from jaxinfer.runtime.step_rows import StepRows, Targets, slots_of

Arrays = Sequence[jax.Array]


class States(NamedTuple):
    """The last step's rows, in buffers of one size, so that the head needs no program for each step size."""

    hidden: jax.Array  # as bits, which a CPU can update in place
    seat: jax.Array
    position: jax.Array


class Forward:
    def __init__(self, config: ModelConfig, build: Build, page_size: int) -> None:
        self.parts = ModelParts(config, build)
        self._config, self._build, self._page_size = config, build, page_size
        self._layer = jax.jit(self._call_layer, static_argnums=0)  # traced once for each kind

    def _call_layer(self, kind: LayerConfig, weights: Arrays, *args: Any) -> tuple[jax.Array, ...]:
        return self.parts.layers[kind].bind(weights)(*args)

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
        advance: bool,
    ) -> tuple[jax.Array, jax.Array, jax.Array, StepContext, Targets, jax.Array]:
        """The seats' new lengths, the hidden state's two terms, and the rows' context, targets and tokens."""
        build, step = self._build, StepRows(batch, computed, rows, decode_only)
        heads = partial(attention_heads, self._config, build.shards)
        context = StepContext(
            live=step.live,
            rope=rope[step.position].view(build.dtype),
            slots=build.context.own_slots(
                slots_of(pages, step.seat, step.position, step.real, self._page_size)
            ),
            plans={
                window or 0: build.context.plan(step.spans, rows, heads(window), decode_only)
                for window in dict.fromkeys(layer.window for layer in self._config.layers)
            },
        )
        fed = tokens[step.seat, step.position]
        x = self.parts.embedding.bind(embedding).embed(fed)
        if advance:
            computed = computed.at[step.spans.sequence, 0].add(step.spans.count)
        return computed, x, jnp.zeros_like(x), context, Targets(step.seat, step.position + 1), fed

    def layers(
        self,
        caches: Arrays,
        x: jax.Array,
        residual: jax.Array,
        weights: Sequence[Arrays],
        pages: jax.Array,
        context: StepContext,
        *,
        kinds: Sequence[LayerConfig],
        taps: Sequence[int],
    ) -> tuple[list[jax.Array], jax.Array, jax.Array, list[jax.Array]]:
        """Also returns the hidden states that enter the tapped ones among these layers."""
        updated, entering = [], []
        for kind, layer_weights, cache in zip(kinds, weights, caches, strict=True):
            x, residual, cache, entered = self._layer(kind, layer_weights, x, residual, cache, pages, context)
            updated.append(cache)
            entering.append(entered)
        return updated, x, residual, [entering[tap] for tap in taps]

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

    def head(self, states: States, head: Arrays, rows: jax.Array, *, width: int) -> tuple[jax.Array, Targets]:
        """Logits of `width` tokens for the chosen rows. Negative rows, which come last, are padding."""
        hidden, seat, position = (field.at[jnp.maximum(rows, 0)].get(mode="clip") for field in states)
        live = (rows >= 0).sum()
        logits = self.parts.head.bind(head).logits(hidden.view(self._build.dtype), live)[:, :width]
        logits = jnp.pad(logits, [(0, 0), (0, width - logits.shape[1])], constant_values=-jnp.inf)
        return logits, Targets(jnp.where(rows < 0, -1, seat), position)
