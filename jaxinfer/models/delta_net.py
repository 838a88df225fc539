"""The mixer that keeps a state of one size for each request: a gated delta net."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxinfer.models.config import LayerConfig, ModelConfig
from jaxinfer.models.layers import TENSOR_AXIS, Build, Linear, RMSNorm, Split, padded, side_by_side
from jaxinfer.models.mixing import Mixed, StepContext
from pallas_kernels.delta import DeltaHeads, DeltaInputs, DeltaState, DeltaWeights
from pallas_kernels.quantize import Rows

GATE_MULTIPLE = 256  # the gates are padded to this, or their matmul could have no tile as wide


def delta_heads(config: ModelConfig, shards: int = 1) -> DeltaHeads:
    """One shard's."""
    assert config.recurrent
    key, value, key_dim, value_dim, taps = config.recurrent
    stride = padded(value, GATE_MULTIPLE)
    return DeltaHeads(key // shards, value // shards, key_dim, value_dim, taps, config.rms_norm_eps, stride)


class Convolution(nnx.Module):
    def __init__(self, heads: DeltaHeads, build: Build) -> None:
        self.weight = nnx.Param(jnp.zeros((heads.channels, 1, heads.taps), build.dtype))


class DeltaNet(nnx.Module):
    """Shards split it by key head. Each has all of the convolution and the gates, which are small."""

    def __init__(self, config: ModelConfig, layer: LayerConfig, build: Build) -> None:
        self.build, self.heads, self.all_heads = build, delta_heads(config, build.shards), delta_heads(config)
        whole, hidden = self.all_heads, config.hidden_size
        unit = math.gcd(whole.key_dim, whole.value_dim)
        self.in_proj_q, self.in_proj_k, self.in_proj_v, self.in_proj_z = (
            Linear((width, hidden), build, layer.qkv, multiple=1, unit=unit)
            for width in [whole.key * whole.key_dim] * 2 + [whole.width] * 2
        )
        self.in_proj_b, self.in_proj_a = (
            Linear((whole.value, hidden), replace(build, shards=1), multiple=GATE_MULTIPLE) for _ in range(2)
        )
        self.conv1d = Convolution(whole, build)
        self.A_log = Split(jnp.zeros(self.heads.value, jnp.float32))
        self.dt_bias = Split(jnp.zeros(self.heads.value, build.dtype))
        self.norm = RMSNorm(whole.value_dim, whole.eps, build)
        self.out_proj = Linear((hidden, whole.width), build, layer.o)

    @property
    def first(self) -> Linear:
        return self.in_proj_b

    @property
    def last(self) -> Linear:
        return self.out_proj

    def __call__(self, x: Rows, state: DeltaState, page_table: jax.Array, step: StepContext) -> Mixed:
        inputs = self._inputs(x, step.live)
        out, state = self.recur(inputs, state, step.recurrence)
        return Mixed(self.build.gather(out, self.all_heads.width), state, inputs)

    def recur(self, inputs: DeltaInputs, state: DeltaState, plan: object) -> tuple[jax.Array, DeltaState]:
        conv = self.conv1d.weight[...][:, 0]
        if self.build.shards > 1:
            parts = (part.reshape(self.heads.taps, -1) for part in self.all_heads.split(conv.T))
            conv = jnp.hstack([self.build.own_columns(part) for part in parts]).T
        weights = DeltaWeights(conv, self.A_log[...], self.dt_bias[...], self.norm.weight[...])
        return self.build.context.delta_net(inputs, weights, state, plan, self.heads)

    def _inputs(self, x: Rows, live: jax.Array) -> DeltaInputs:
        wide = [self.in_proj_q, self.in_proj_k, self.in_proj_v, self.in_proj_z]
        narrow = [self.in_proj_b, self.in_proj_a]
        if self.in_proj_q.scheme is None and self.build.shards == 1:
            return DeltaInputs(side_by_side(wide + narrow, x, live))
        gates = side_by_side(narrow, x, live)
        if self.build.shards > 1:  # its own heads' come to the front
            gates = jnp.roll(gates, -lax.axis_index(TENSOR_AXIS) * self.heads.value, axis=1)
        return DeltaInputs(side_by_side(wide, x, live), gates)
