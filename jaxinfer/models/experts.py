"""The feed-forward parts in which a router sends each row to a few of many MLPs."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from jaxinfer.models.config import LayerConfig, ModelConfig
from jaxinfer.models.layers import SHARD_MULTIPLE, Build, Linear, RMSNorm, side_by_side
from jaxinfer.models.mlp import MLP, Fed
from pallas_kernels import elementary
from pallas_kernels.portable.dense import gated
from pallas_kernels.quantize import Quantized, Rows
from pallas_kernels.routing import Routes, Routing


class Router(Linear):
    """It is never quantised, and is whole on every shard, so that all choose alike with no exchange."""

    def __init__(
        self, config: ModelConfig, layer: LayerConfig, build: Build, multiplier: float = 1.0
    ) -> None:
        experts = layer.experts
        assert experts
        shape, whole = (experts.count, config.hidden_size), replace(build, shards=1)
        super().__init__(shape, whole, None, experts.bias, multiple=SHARD_MULTIPLE, multiplier=multiplier)
        self.routing = Routing(experts.count, experts.chosen, experts.renormalise)

    def route(self, x: Rows, live: jax.Array, chosen: jax.Array | None) -> Routes:
        return self.choose(side_by_side([self], x, live, jnp.float32), live, chosen)

    def choose(self, logits: jax.Array, live: jax.Array, chosen: jax.Array | None) -> Routes:
        """Only a backward pass is told what was `chosen`."""
        given = {} if chosen is None else {"ids": chosen}
        return self.build.backend.route(logits, self.routing, live, **given)


class Experts(nnx.Module):
    """Each shard has a part of every expert's outputs, so that no sum crosses shards."""

    def __init__(self, config: ModelConfig, layer: LayerConfig, build: Build) -> None:
        experts = layer.experts
        assert experts
        shape = experts.width, config.hidden_size
        stacked = partial(Linear, build=build, bias=experts.bias, experts=experts.count)
        self.gate_proj, self.up_proj = (
            stacked(shape, scheme=layer.experts_gate_up, unit=experts.width) for _ in range(2)
        )
        self.down_proj = stacked(shape[::-1], scheme=layer.experts_down)
        self.build, self.activation, self.multiplier = build, experts.activation, config.residual_multiplier

    def __call__(self, x: Rows, routes: Routes, live: jax.Array, onto: jax.Array | None = None) -> jax.Array:
        down, build, backend = self.down_proj, self.build, self.build.backend
        wide = build.gather(self._gated(x, routes, live), self.gate_proj.width)
        experts = routes.ids.ravel() if down.reordered else None
        pairs = down.operand(wide, live * routes.ids.shape[1], experts)
        results = backend.expert_linear(pairs, down.projection, routes, build.dtype)
        if build.shards == 1:
            return backend.combine(results, routes.weights, live, self.multiplier, onto)
        out = build.gather(backend.combine(results, routes.weights, live, self.multiplier), down.width)
        return out if onto is None else jnp.where(live > 0, onto + out, onto)

    def _gated(self, x: Rows, routes: Routes, live: jax.Array) -> jax.Array:
        gate, up, backend, dtype = self.gate_proj, self.up_proj, self.build.backend, self.build.dtype
        if not gate.reordered:
            x = gate.operand(x, live)
            return backend.expert_swiglu(x, gate.projection, up.projection, routes, dtype, self.activation)
        # Each expert takes the inputs in its own order, so each pair needs its own row.
        assert not isinstance(x, Quantized)
        pairs = gate.operand(jnp.repeat(x, routes.ids.shape[1], axis=0), live, routes.ids.ravel())
        halves = [backend.expert_linear(pairs, half.projection, routes, dtype) for half in (gate, up)]
        return gated(halves[0].astype(jnp.float32), halves[1].astype(jnp.float32), self.activation).astype(
            dtype
        )


class Mixture(nnx.Module):
    def __init__(self, config: ModelConfig, layer: LayerConfig, build: Build) -> None:
        self.gate, self.experts = Router(config, layer, build), Experts(config, layer, build)

    @property
    def first(self) -> Linear:
        return self.gate

    def feed(self, x: Rows, live: jax.Array, onto: jax.Array | None, chosen: jax.Array | None) -> Fed:
        routes = self.gate.route(x, live, chosen)
        return Fed(self.experts(x, routes, live, onto), routes.ids)


class GatedMixture(Mixture):
    """Qwen's. After the chosen experts comes one that all rows pass, weighted by a sigmoid of its own."""

    def __init__(self, config: ModelConfig, layer: LayerConfig, build: Build) -> None:
        super().__init__(config, layer, build)
        assert layer.experts
        self.shared_expert = MLP(replace(config, intermediate_size=layer.experts.gated_width), layer, build)
        whole = replace(build, shards=1)
        self.shared_expert_gate = Linear((1, config.hidden_size), whole, multiple=SHARD_MULTIPLE)

    def feed(self, x: Rows, live: jax.Array, onto: jax.Array | None, chosen: jax.Array | None) -> Fed:
        # The router takes the further columns for padding.
        logits = side_by_side([self.gate, self.shared_expert_gate], x, live, jnp.float32)
        routes, weight = self.gate.choose(logits, live, chosen), logits[:, -SHARD_MULTIPLE, None]
        shared, total = self.shared_expert.feed(x, live, None, None).out, self.experts(x, routes, live, onto)
        return Fed(
            self.gate.build.backend.combine(shared, elementary.sigmoid(weight), live, onto=total), routes.ids
        )


class SharedMixture(MLP):
    """A dense MLP, whose output is added after the experts'."""

    def __init__(self, config: ModelConfig, layer: LayerConfig, build: Build) -> None:
        super().__init__(config, layer, build)
        self.gate, self.experts = Router(config, layer, build), Experts(config, layer, build)

    @property
    def first(self) -> Linear:
        return self.gate

    def feed(self, x: Rows, live: jax.Array, onto: jax.Array | None, chosen: jax.Array | None) -> Fed:
        routes = self.gate.route(x, live, chosen)
        return Fed(super().feed(x, live, self.experts(x, routes, live, onto), None).out, routes.ids)


class NormedMixture(MLP):
    """Gemma 4's. It takes the hidden state as it is, and norms it apart for the MLP, router and experts."""

    def __init__(self, config: ModelConfig, layer: LayerConfig, build: Build) -> None:
        super().__init__(config, layer, build)
        self.gate = Router(config, layer, build, multiplier=config.hidden_size**-0.5)
        self.experts = Experts(config, layer, build)
        self.per_expert_scale = nnx.Param(jnp.ones(self.gate.width, build.dtype))
        norm = partial(RMSNorm, config.hidden_size, config.rms_norm_eps, build)
        self.pre_norm, self.post_norm, self.gate_norm = norm(), norm(), norm()
        self.experts_pre_norm, self.experts_post_norm = norm(), norm()

    def feed(self, x: Rows, live: jax.Array, onto: jax.Array | None, chosen: jax.Array | None) -> Fed:
        assert onto is None and not isinstance(x, Quantized), "the layer has a norm after it, and none before"
        dense = super().feed(self.pre_norm(x, live, feeds=self.gate_proj), live, None, None).out
        ids, weights, plan = self.gate.route(self.gate_norm(x, live), live, chosen)
        scales = self.gate.build.backend.embed(self.per_expert_scale[...][:, None], ids.ravel())
        routes = Routes(ids, weights * scales.reshape(ids.shape), plan)
        sparse = self.experts(self.experts_pre_norm(x, live, feeds=self.experts.gate_proj), routes, live)
        return Fed(self.experts_post_norm.add_to(self.post_norm(dense, live), sparse, live, None), ids)
