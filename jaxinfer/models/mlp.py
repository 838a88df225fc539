"""The dense feed-forward part."""

from typing import NamedTuple

import jax
from flax import nnx

from jaxinfer.models.config import LayerConfig, ModelConfig
from jaxinfer.models.layers import Build, Linear, deltas_of
from pallas_kernels.quantize import Rows


class Fed(NamedTuple):
    out: jax.Array
    chosen: jax.Array | None = None  # if there are experts, each row's: int32 [rows, k], best first


class MLP(nnx.Module):
    def __init__(self, config: ModelConfig, layer: LayerConfig, build: Build) -> None:
        shape, self.activation = (config.intermediate_size, config.hidden_size), config.activation
        self.gate_proj, self.up_proj = (
            Linear(shape, build, layer.gate_up, config.mlp_bias, unit=shape[0]) for _ in range(2)
        )
        self.down_proj = Linear(
            shape[::-1], build, layer.down, config.mlp_bias, multiplier=config.residual_multiplier
        )

    @property
    def first(self) -> Linear:
        return self.gate_proj

    def __call__(self, x: Rows, live: jax.Array) -> jax.Array:
        gate, up, build = self.gate_proj, self.up_proj, self.gate_proj.build
        added, x = deltas_of([gate, up], x, live), gate.operand(x, live)
        wide = build.backend.swiglu(
            x, gate.projection, up.projection, live, build.dtype, self.activation, **added
        )
        return build.gather(wide, gate.width)

    def feed(self, x: Rows, live: jax.Array, onto: jax.Array | None, chosen: jax.Array | None) -> Fed:
        wide, down = self(x, live), self.down_proj
        return Fed(down(wide, live) if onto is None else down.add_to(onto, wide, live))
