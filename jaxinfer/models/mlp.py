"""The dense feed-forward part."""

import jax
from flax import nnx

from jaxinfer.models.config import LayerConfig, ModelConfig
from jaxinfer.models.layers import Build, Linear
from pallas_kernels.quantize import Rows


class MLP(nnx.Module):
    def __init__(self, config: ModelConfig, layer: LayerConfig, build: Build) -> None:
        shape, self.activation = (config.intermediate_size, config.hidden_size), config.activation
        self.gate_proj = Linear(shape, build, layer.gate_up, config.mlp_bias)
        self.up_proj = Linear(shape, build, layer.gate_up, config.mlp_bias)
        self.down_proj = Linear(
            shape[::-1], build, layer.down, config.mlp_bias, multiplier=config.residual_multiplier
        )

    @property
    def first(self) -> Linear:
        return self.gate_proj

    @property
    def last(self) -> Linear:
        return self.down_proj

    def __call__(self, x: Rows, live: jax.Array) -> jax.Array:
        gate, up, build = self.gate_proj, self.up_proj, self.gate_proj.build
        x = gate.operand(x, live)
        wide = build.backend.swiglu(x, gate.projection, up.projection, live, build.dtype, self.activation)
        return build.gather(wide, gate.width)
