"""The dense feed-forward part."""

import jax
from flax import nnx

from jaxinfer.models.config import LayerConfig, ModelConfig
from jaxinfer.models.layers import Build, Linear
from pallas_kernels.quantize import Rows


class MLP(nnx.Module):
    def __init__(self, config: ModelConfig, layer: LayerConfig, build: Build) -> None:
        shape = config.intermediate_size, config.hidden_size
        self.gate_proj = Linear(shape, build, layer.gate_up, config.mlp_bias)
        self.up_proj = Linear(shape, build, layer.gate_up, config.mlp_bias)
        self.down_proj = Linear(
            shape[::-1], build, layer.down, config.mlp_bias, multiplier=config.residual_multiplier
        )

    def add_to(self, hidden: jax.Array, x: Rows, live: jax.Array) -> jax.Array:
        gate, build = self.gate_proj, self.gate_proj.build
        wide = build.backend.swiglu(
            gate.operand(x, live), gate.projection, self.up_proj.projection, live, build.dtype
        )
        return self.down_proj.add_to(hidden, build.gather(wide, gate.width), live)
