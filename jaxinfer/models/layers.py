"""The building blocks, as Flax NNX modules. A parameter's path is its Hugging Face name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from jaxinfer.models.formats import format_of
from jaxinfer.models.schemes import ORDER, AnyScheme, Tensor
from pallas_kernels import elementary
from pallas_kernels.adapters import Adapters
from pallas_kernels.backend import Backend, Weight
from pallas_kernels.context import Context
from pallas_kernels.quantize import Quantized, Quantizer, Rows, multiplied

TENSOR_AXIS = "tensor"
VOCAB_MULTIPLE = 128  # the embedding and the head get zero rows up to this, so that tiles divide them
SHARD_MULTIPLE = 64  # and so does each device's share of another weight


def padded(size: int, multiple: int) -> int:
    return size + -size % multiple


@dataclass(frozen=True)
class Build:
    """What a model is built for. With several shards, its modules run under `shard_map`."""

    dtype: np.dtype
    context: Context
    shards: int = 1

    @property
    def backend(self) -> Backend:
        return self.context.backend

    def gather(self, x: jax.Array, width: int) -> jax.Array:
        """All shards' columns, less the padding. Values are only copied, so no bit depends on the shards."""
        return (lax.all_gather(x, TENSOR_AXIS, axis=1, tiled=True) if self.shards > 1 else x)[:, :width]

    def own_columns(self, x: jax.Array) -> jax.Array:
        """Undoes `gather`."""
        width = x.shape[1] // self.shards
        return (
            lax.dynamic_slice_in_dim(x, lax.axis_index(TENSOR_AXIS) * width, width, 1)
            if self.shards > 1
            else x
        )


class Split(nnx.Param):
    """A parameter whose output rows are shared out among the shards."""


class Stacked(Split):
    """One with a first axis of experts, before its output rows."""


@dataclass(frozen=True, eq=False)
class Adapted:
    """A linear layer's adapters, and the plan that says which row has which."""

    adapters: Adapters
    plan: Any


class Linear(nnx.Module):
    weight: nnx.Param  # its format says what other parameters it has
    adapted: Adapted | None = None  # set on a bound module, in a step in which some row has an adapter

    def __init__(
        self,
        shape: tuple[int, int],
        build: Build,
        scheme: AnyScheme | None = None,
        bias: bool = False,
        multiple: int | None = None,
        multiplier: float = 1.0,
        experts: int | None = None,
        unit: int = 0,
    ) -> None:
        """A shard's rows are padded to `multiple`. The output, bias included, is scaled by `multiplier`.

        With `experts`, it holds so many layers, for the ops that take them stacked. Give `unit`, such as
        a head's size, if shards or a checkpoint's fused tensor may cut the outputs at any multiple of it.
        """
        self.build, self.scheme, (self.width, self.depth), self.multiplier = build, scheme, shape, multiplier
        self.format = format_of(scheme, self.depth, build.dtype, unit)
        multiple = multiple or (SHARD_MULTIPLE if build.shards > 1 else 1)
        self.rows = padded(-(-self.width // build.shards), multiple)  # of one shard
        self.stack: tuple[int, ...] = (experts,) if experts else ()
        param = Stacked if experts else Split if build.shards > 1 else nnx.Param
        outputs, by_output = (*self.stack, self.rows), self.format.by_output()
        tensors = {part: jnp.zeros(outputs + row, dtype) for part, (row, dtype) in by_output.items()}
        arrays = {part: param(x) for part, x in self.format.pack(tensors, build.backend, {}).items()}
        arrays |= {part: nnx.Param(jnp.zeros(*kind)) for part, kind in self.format.shared(self.stack).items()}
        if bias:
            arrays["bias"] = param(jnp.zeros(outputs, build.dtype))
        self.parts = tuple(arrays)
        for part, array in arrays.items():
            setattr(self, part, array)

    def stored_tensors(self) -> dict[str, Tensor]:
        """As a checkpoint has them once it has been read: whole, unpadded and unpacked."""
        tensors = {"weight": Tensor((self.width, self.depth))}
        tensors |= {"bias": Tensor((self.width,))} if "bias" in self.parts else {}
        tensors |= self.scheme.tensors(self.width, self.depth) if self.scheme else {}
        return {part: Tensor(self.stack + shape, dtypes) for part, (shape, dtypes) in tensors.items()}

    @property
    def arrays(self) -> dict[str, jax.Array]:
        return {part: getattr(self, part)[...] for part in self.parts}

    @property
    def projection(self) -> Weight:
        return self.format.projection(self.arrays)

    @property
    def quantizer(self) -> Quantizer | None:
        """What its input must go through."""
        return self.format.quantizer(self.arrays)

    @property
    def reordered(self) -> bool:
        return ORDER in self.parts

    def operand(self, x: Rows, live: jax.Array, experts: jax.Array | None = None) -> Rows:
        """`x` as the ops take it with this weight. A stack must be told each row's expert."""
        if isinstance(x, Quantized):
            return x
        if self.reordered:
            order = self.arrays[ORDER] if experts is None else self.arrays[ORDER].at[experts].get(mode="clip")
            # Picking whole columns would leave a transposed array, which a CPU cannot multiply in bfloat16.
            return jnp.take_along_axis(x, jnp.broadcast_to(order, x.shape), axis=1, mode="clip")
        quantizer = self.quantizer
        return self.build.backend.quantize(x, quantizer, live) if quantizer else x

    def __call__(self, x: Rows, live: jax.Array, out_dtype: DTypeLike | None = None) -> jax.Array:
        return self.build.gather(side_by_side([self], x, live, out_dtype), self.width)

    def add_to(self, hidden: jax.Array, x: Rows, live: jax.Array) -> jax.Array:
        """`hidden + self(x)`, as `Backend.add_linear` makes it."""
        if self.build.shards > 1:
            return jnp.where(live > 0, hidden + self(x, live), hidden)
        added, x = deltas_of([self], x, live), self.operand(x, live)
        return self.build.backend.add_linear(hidden, x, self.projection, live, self.multiplier, **added)


def deltas_of(linears: Sequence[Linear], x: Rows, live: jax.Array) -> dict[str, Any]:
    """The keyword with which an op adds the adapters of layers that share an input, if they have any."""
    if not (adapted := [linear.adapted for linear in linears if linear.adapted]):
        return {}
    assert len(adapted) == len(linears) and not isinstance(x, Quantized)
    backend, adapters = linears[0].build.backend, [each.adapters for each in adapted]
    return {"deltas": backend.narrow(x, adapters, adapted[0].plan, live)}


def side_by_side(
    linears: Sequence[Linear], x: Rows, live: jax.Array, out_dtype: DTypeLike | None = None
) -> jax.Array:
    """This shard's columns of several layers that share an input, from one kernel."""
    first, projections = linears[0], [linear.projection for linear in linears]
    added, x, build = deltas_of(linears, x, live), first.operand(x, live), first.build
    return build.backend.linear(x, projections, live, out_dtype or build.dtype, first.multiplier, **added)


class Vocabulary(Linear):
    """An embedding, a head, or both."""

    def __init__(
        self,
        size: int,
        hidden_size: int,
        build: Build,
        scheme: AnyScheme | None = None,
        multiplier: float = 1.0,
        cap: float | None = None,
    ) -> None:
        super().__init__((size, hidden_size), build, scheme, multiple=VOCAB_MULTIPLE, multiplier=multiplier)
        self.cap = cap

    def embed(self, token_ids: jax.Array) -> jax.Array:
        return multiplied(self.look_up(token_ids), self.multiplier)

    def look_up(self, token_ids: jax.Array) -> jax.Array:
        """The tokens' rows as they are stored, which is what an EAGLE head is trained on."""
        backend, shards = self.build.backend, self.build.shards
        if shards == 1:
            return backend.embed(self.weight[...], token_ids)
        rows = self.rows
        by_shard = lax.all_gather(backend.embed(self.weight[...], token_ids % rows), TENSOR_AXIS)
        return by_shard[token_ids // rows, jnp.arange(len(token_ids))]

    def logits(self, hidden: jax.Array, live: jax.Array) -> jax.Array:
        logits = self(hidden, live, jnp.float32)
        return multiplied(elementary.tanh(multiplied(logits, 1 / self.cap)), self.cap) if self.cap else logits


class RMSNorm(nnx.Module):
    def __init__(self, width: int, eps: float, build: Build, offset: float = 0.0) -> None:
        """Its gain is its weight plus `offset`."""
        self.weight = nnx.Param(jnp.ones(width, build.dtype))
        self.backend, self.eps, self.offset = build.backend, eps, offset

    def __call__(self, x: jax.Array, live: jax.Array, feeds: Linear | None = None) -> Any:
        """The norm of `x`, ready for the layer that it feeds."""
        quantizer = feeds.quantizer if feeds and not feeds.adapted else None  # adapters take it unrounded
        return self.backend.rms_norm(x, self.weight[...], self.eps, live, quantizer, self.offset)

    def add_to(self, hidden: jax.Array, x: jax.Array, live: jax.Array, scale: jax.Array | None) -> jax.Array:
        """`(hidden + self(x)) * scale`, as `Backend.add_norm` makes it."""
        return self.backend.add_norm(hidden, x, self.weight[...], self.eps, live, self.offset, scale)
