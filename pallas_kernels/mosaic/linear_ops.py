"""The GPU backends' linear layers: from an op to the matmul that each backend supplies."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.adapters import Adapters, Deltas
from pallas_kernels.backend import Weight
from pallas_kernels.four_bit import FourBit
from pallas_kernels.mosaic import narrowing, norm, router
from pallas_kernels.mosaic.expert_work import Grouped
from pallas_kernels.mosaic.launch import Instructions
from pallas_kernels.mosaic.problem import BLOCK_FP8, FP8_SUM_LENGTH, Problem
from pallas_kernels.quantize import BLOCK_OUTPUTS, Quantized, Quantizer, Rows
from pallas_kernels.routing import Routes, Routing


def _operand_type(x: Rows) -> str:
    if isinstance(x, Quantized):
        return BLOCK_FP8 if x.scale.ndim == 2 else x.values.dtype.name
    return x.dtype.name


class LinearOps(ABC):
    @property
    @abstractmethod
    def instructions(self) -> Instructions: ...

    @abstractmethod
    def multiply(
        self, problem: Problem, x: Rows, projections: Sequence[Any], live: jax.Array, **options: Any
    ) -> jax.Array:
        """The options are `out_dtype`, and perhaps an `activation`, a `multiplier`, `deltas` and `onto`."""

    @abstractmethod
    def multiply_experts(
        self, problem: Grouped, x: Rows, projections: Sequence[Any], lists: Any, **options: Any
    ) -> jax.Array:
        """The options are `out_dtype`, and perhaps an `activation`."""

    @abstractmethod
    def multiply_four_bit(self, x: Any, projections: Any, live: jax.Array, **options: Any) -> jax.Array:
        """As `multiply`. One more option says whether it is `gated`."""

    @abstractmethod
    def multiply_four_bit_experts(
        self, x: Any, projections: Any, routes: Routes, **options: Any
    ) -> jax.Array:
        """As `multiply_experts`."""

    def plan_adapters(self, slots: jax.Array, count: int, live: jax.Array) -> Any:
        return narrowing.plan_adapters(slots, count, live)

    def narrow(self, x: jax.Array, adapters: Sequence[Adapters], plan: Any, live: jax.Array) -> Deltas:
        return narrowing.narrow(x, adapters, plan, self.instructions)

    def pack(self, weight: jax.Array) -> jax.Array:
        """Pads an 8-bit operand's depth to whole FP8 sums. Quantised rows go through it too, to match."""
        spare = -weight.shape[-1] % FP8_SUM_LENGTH if weight.dtype.itemsize == 1 else 0
        return jnp.pad(weight, [(0, 0)] * (weight.ndim - 1) + [(0, spare)]) if spare else weight

    def pack_scales(self, scale: jax.Array) -> jax.Array:
        return scale[..., ::BLOCK_OUTPUTS, :].swapaxes(-1, -2)

    def embed(self, weight: jax.Array, ids: jax.Array) -> jax.Array:
        return weight.at[ids].get(mode="clip")

    def quantize(self, x: jax.Array, quantizer: Quantizer, live: jax.Array) -> Quantized:
        return norm.quantize(x, quantizer, live, self.instructions)

    def _packed(self, x: Rows) -> Rows:
        return x._replace(values=self.pack(x.values)) if isinstance(x, Quantized) else x

    def _matmul(
        self,
        x: Rows,
        projections: Sequence[Weight],
        live: jax.Array,
        out_dtype: DTypeLike,
        gated: bool,
        deltas: Deltas | None,
        **options: Any,
    ) -> jax.Array:
        options |= {"deltas": deltas} if deltas else {}
        if isinstance(projections[0], FourBit):
            return self.multiply_four_bit(x, projections, live, gated=gated, out_dtype=out_dtype, **options)
        x = self._packed(x)
        values, widths = jax.tree.leaves(x)[0], tuple(len(p.weight) for p in projections)
        rows, depth = values.shape
        problem = Problem(rows, widths, depth, gated, jnp.dtype(out_dtype).itemsize, _operand_type(x))
        return self.multiply(problem, x, projections, live, out_dtype=out_dtype, **options)

    def linear(
        self,
        x: Rows,
        projections: Sequence[Weight],
        live: jax.Array,
        out_dtype: DTypeLike,
        multiplier: float = 1.0,
        deltas: Deltas | None = None,
    ) -> jax.Array:
        return self._matmul(
            x, projections, live, out_dtype, gated=False, deltas=deltas, multiplier=multiplier
        )

    def add_linear(
        self,
        onto: jax.Array,
        x: Rows,
        projection: Weight,
        live: jax.Array,
        multiplier: float = 1.0,
        deltas: Deltas | None = None,
    ) -> jax.Array:
        return self._matmul(
            x, [projection], live, onto.dtype, gated=False, deltas=deltas, multiplier=multiplier, onto=onto
        )

    def swiglu(
        self,
        x: Rows,
        gate: Weight,
        up: Weight,
        live: jax.Array,
        out_dtype: DTypeLike,
        activation: str = "silu",
        deltas: Deltas | None = None,
    ) -> jax.Array:
        return self._matmul(x, [gate, up], live, out_dtype, gated=True, deltas=deltas, activation=activation)

    def route(self, logits: jax.Array, routing: Routing, live: jax.Array) -> Routes:
        return router.route(logits, routing, live, self.instructions)

    def _grouped(self, x: Rows, projections: Sequence[Weight], routes: Routes, **options: Any) -> jax.Array:
        if isinstance(projections[0], FourBit):
            return self.multiply_four_bit_experts(x, projections, routes, **options)
        (rows, k), weight = routes.ids.shape, projections[0].weight
        experts, width, depth = weight.shape
        problem = Grouped(rows, k, experts, width, depth, len(projections) == 2, _operand_type(x))
        joined = jax.tree.map(lambda stacked: stacked.reshape(-1, *stacked.shape[2:]), projections)
        return self.multiply_experts(problem, self._packed(x), joined, routes.plan, **options)

    def expert_swiglu(
        self,
        x: Rows,
        gate: Weight,
        up: Weight,
        routes: Routes,
        out_dtype: DTypeLike,
        activation: str = "silu",
    ) -> jax.Array:
        return self._grouped(x, [gate, up], routes, out_dtype=out_dtype, activation=activation)

    def expert_linear(self, x: Rows, projection: Weight, routes: Routes, out_dtype: DTypeLike) -> jax.Array:
        return self._grouped(x, [projection], routes, out_dtype=out_dtype)
