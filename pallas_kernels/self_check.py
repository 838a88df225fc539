"""A quick trial of a backend's main kernels, against the reference and across row counts."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels import reference
from pallas_kernels.adapters import NO_ADAPTER, RANK_MULTIPLE, Adapters
from pallas_kernels.backend import Backend, Heads, Projected, Projection, SharedRange, Weight
from pallas_kernels.delta import CARRIED, NO_SLOT, DeltaHeads, DeltaInputs, DeltaWeights, Runs
from pallas_kernels.four_bit import Coding, FourBit, expanded
from pallas_kernels.mosaic.nibbles import stored_group
from pallas_kernels.options import compiler_options
from pallas_kernels.quantize import BLOCK_INPUTS, BLOCK_OUTPUTS, Quantizer
from pallas_kernels.routing import Routing
from pallas_kernels.spans import Spans

_ROWS, _FEW_ROWS, _WIDTH, _WINDOW = 1024, 8, 768, 600
_CHOSEN = np.array([0, 1, 127, 128, 511, 512, 700, 1023], np.int32)  # around the edges of blocks and segments
_SHARED = SharedRange([6, 7], 0, 640)  # of the last two of those: a whole segment, and some of the next
_TOLERANCE = {1: 5e-2, 2: 5e-3}  # by the bytes of an operand


class Needs(NamedTuple):
    """Which kernels a model runs, beside those for bfloat16 norms and matmuls."""

    heads: Iterable[Heads] = ()
    page_size: int = 64
    eight_bit_types: Iterable[DTypeLike] = ()
    experts: bool = False
    delta: bool = False
    four_bit: Iterable[Coding] = ()
    block_fp8: bool = False
    adapters: bool = False


class _Form(NamedTuple):
    """Of a trial's weights."""

    dtype: np.dtype
    coding: Coding | None = None
    in_blocks: bool = False

    @property
    def name(self) -> str:
        return self.coding.kind if self.coding else "block FP8" if self.in_blocks else self.dtype.name

    @property
    def quantizer(self) -> Quantizer | None:
        return Quantizer(self.dtype, in_blocks=self.in_blocks) if self.dtype.itemsize == 1 else None

    def weights(self, backend: Backend, seed: int, *shape: int) -> tuple[Weight, Weight]:
        """For the backend, and the same for the reference."""
        if self.coding is None:
            weight = jnp.asarray((_noise(seed, *shape) * 20).astype(self.dtype))
            if self.in_blocks:
                blocks = *shape[:-2], shape[-2] // BLOCK_OUTPUTS, shape[-1] // BLOCK_INPUTS
                scale = jnp.exp2(_noise(seed, *blocks)).repeat(BLOCK_OUTPUTS, axis=-2)
                packed = Projection(backend.pack(weight), scale=backend.pack_scales(scale))
                return packed, Projection(weight, scale=scale)
            plain = Projection(weight, scale=jnp.ones(shape[:-1]) if self.quantizer else None)
            return plain._replace(weight=backend.pack(weight)), plain
        draw, coding = np.random.default_rng(seed).integers, replace(self.coding, depth=shape[-1])
        groups = *shape[:-1], coding.depth // coding.group
        codes: Any = draw(0, 256, (*shape[:-1], coding.depth // 2), np.uint8)
        scales: Any = draw(124, 132, groups, np.uint8)
        scales = (scales / 32 - 3).astype(self.dtype) if coding.kind == "int4" else scales
        zeros: Any = draw(0, 16, groups, np.uint8) if coding.has_zeros else None
        stored = FourBit(codes, None, scales, zeros, coding)
        with jax.ensure_compile_time_eval():
            return backend.pack_four_bit(stored), Projection(expanded(stored, self.dtype))


def _forms(needs: Needs) -> Iterator[_Form]:
    yield from (_Form(jnp.dtype(kind)) for kind in (jnp.bfloat16, *needs.eight_bit_types))
    if needs.block_fp8:
        yield _Form(jnp.dtype(jnp.float8_e4m3fn), in_blocks=True)
    for coding in needs.four_bit:  # the kernels know no longer group, nor one that is cut short
        yield _Form(jnp.dtype(jnp.bfloat16), replace(coding, group=stored_group(coding), depth=_WIDTH))


def _trials(needs: Needs) -> Iterator[tuple[str, Any, int, int]]:
    """Each one's name and function, the width of its input, and the bytes of its operands."""
    for own in needs.heads:  # all KV heads run the same code, so one will do
        heads = replace(own, query=own.group, kv=1, window=own.window and _WINDOW, scale=None)
        trial = partial(_attention, heads=heads, page_size=needs.page_size)
        yield f"attention with heads of {heads.dim}", trial, (heads.query + 2) * heads.dim, 2
    if needs.delta:
        yield "the delta net", _delta_net, _WIDTH, 2
    for form in dict.fromkeys(_forms(needs)):
        yield f"the {form.name} matmul", partial(_projection, form=form), _WIDTH, form.dtype.itemsize
        if needs.adapters:
            yield (
                f"the {form.name} matmul with adapters",
                partial(_adapted, form=form),
                _WIDTH,
                form.dtype.itemsize,
            )
        if needs.experts:
            yield f"a layer of {form.name} experts", partial(_experts, form=form), _WIDTH, form.dtype.itemsize


def faults(backend: Backend, platform: str, needs: Needs) -> Iterator[str]:
    """What is wrong, in words. Each trial gives all rows, a few rows computed apart in one or more ways, and
    the reference."""
    for name, trial, width, itemsize in _trials(needs):
        run = jax.jit(partial(trial, backend), compiler_options=compiler_options(platform))
        x = _noise(0, _ROWS, width).astype(jnp.bfloat16)
        whole, *apart, exact = (np.asarray(result).astype(np.float32) for result in run(x))
        error = np.linalg.norm(whole - exact) / np.linalg.norm(exact)
        if not error < _TOLERANCE[itemsize]:
            yield f"{name} is off by {error:.2g} of its size"
        elif any(few.tobytes() != whole[_CHOSEN].tobytes() for few in apart):
            yield f"{name} gives other bits for {_FEW_ROWS} rows than for {_ROWS}"


def _noise(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def _projection(backend: Backend, x: jax.Array, form: _Form) -> tuple[jax.Array, ...]:
    """After a norm."""
    packed, plain = form.weights(backend, 1, 1024, _WIDTH)
    gains = jnp.asarray(_noise(2, _WIDTH), x.dtype)

    def project(x: jax.Array) -> jax.Array:
        live = jnp.int32(len(x))
        normed = backend.rms_norm(x, gains, 1e-5, live, form.quantizer)
        return backend.linear(normed, [packed], live, jnp.float32)

    exact = reference.linear(reference.rms_norm(x, gains, 1e-5), [plain], "float32")
    return project(x), project(x[_CHOSEN]), exact


def _adapted(backend: Backend, x: jax.Array, form: _Form) -> tuple[jax.Array, ...]:
    """With two adapters, and rows that have none."""
    packed, plain = form.weights(backend, 1, 1024, _WIDTH)
    shapes, slots = [(2, RANK_MULTIPLE, _WIDTH), (2, 1024, RANK_MULTIPLE)], jnp.arange(_ROWS) % 3 + NO_ADAPTER
    a, b = (jnp.asarray(_noise(8, *shape), x.dtype) for shape in shapes)
    adapters = Adapters(a, b, jnp.array([3.0, 5.0]))

    def project(x: jax.Array, slots: jax.Array) -> jax.Array:
        live = jnp.int32(len(x))
        deltas = backend.narrow(x, [adapters], backend.plan_adapters(slots, 2, live), live)
        operand = backend.quantize(x, form.quantizer, live) if form.quantizer else x
        return backend.linear(operand, [packed], live, jnp.float32, deltas=deltas)

    exact = reference.linear(x, [plain], "float32") + reference.delta(x, adapters, slots)
    return project(x, slots), project(x[_CHOSEN], slots[_CHOSEN]), exact


def _experts(backend: Backend, x: jax.Array, form: _Form) -> tuple[jax.Array, ...]:
    """A row's first values are its logits."""
    routing, quantizer, shapes = Routing(8, 2), form.quantizer, [(128, _WIDTH), (128, _WIDTH), (_WIDTH, 128)]
    stacks = (form.weights(backend, seed, routing.experts, *shape) for seed, shape in enumerate(shapes, 4))
    (gate, up, down), plain = zip(*stacks, strict=True)

    def operand(x: jax.Array, live: jax.Array) -> Any:
        return backend.quantize(x, quantizer, live) if quantizer else x

    def layer(x: jax.Array) -> jax.Array:
        live = jnp.int32(len(x))
        routes = backend.route(x.astype(jnp.float32), routing, live)
        wide = backend.expert_swiglu(operand(x, live), gate, up, routes, x.dtype)
        results = backend.expert_linear(operand(wide, live * routing.k), down, routes, x.dtype)
        return backend.combine(results, routes.weights, live)

    ids, weights = reference.route(x.astype(jnp.float32), routing)
    first = reference.quantize(x, quantizer) if quantizer else x
    wide = reference.expert_swiglu(first, plain[0], plain[1], ids, x.dtype)
    second = reference.quantize(wide, quantizer) if quantizer else wide
    exact = reference.combine(reference.expert_linear(second, plain[2], ids, x.dtype), weights)
    return layer(x), layer(x[_CHOSEN]), exact


def _attention(backend: Backend, qkv: jax.Array, heads: Heads, page_size: int) -> tuple[jax.Array, ...]:
    """One sequence as a chunk, and then some of its tokens as decodes, with and without sharing keys."""
    angles = _noise(3, _ROWS, heads.dim // 2)
    rope = jnp.asarray(np.hstack([np.cos(angles), np.sin(angles)]), qkv.dtype)
    kind = backend.cache_type(_ROWS // page_size, page_size, heads, qkv.dtype)
    table, each = jnp.arange(_ROWS // page_size)[None], jnp.arange(_FEW_ROWS)

    def store(positions: jax.Array, cache: jax.Array) -> tuple[jax.Array, jax.Array]:
        projected = Projected(qkv[positions].reshape(len(positions), -1, heads.dim), rope[positions])
        return backend.rotate_and_store(projected, positions, cache, heads)

    def attend(q: jax.Array, cache: jax.Array, spans: Spans, shared: jax.Array | None = None) -> jax.Array:
        plan = backend.plan_attention(spans, len(q), heads, _ROWS, len(q) == _FEW_ROWS, shared)
        return backend.attention(q, cache, table, plan, heads).reshape(len(q), -1)

    zeros = jnp.zeros_like(each)
    q, cache = store(jnp.arange(_ROWS), jnp.zeros(kind.shape, kind.dtype))
    whole = attend(q, cache, Spans(zeros, zeros, zeros, jnp.where(each == 0, _ROWS, 0), None))
    decodes = Spans(zeros, each, jnp.asarray(_CHOSEN), zeros + 1, jnp.int32(_FEW_ROWS))
    q, cache = store(decodes.position, cache)
    apart = [attend(q, cache, decodes)]
    if backend.shared_block:
        work = backend.plan_sharing([_SHARED], np.zeros(_FEW_ROWS, int), _FEW_ROWS, heads, _ROWS)
        apart.append(attend(q, cache, decodes, jnp.asarray(work.numbers)))
    return whole, *apart, reference.attention(qkv, rope, heads)


def _delta_net(backend: Backend, x: jax.Array) -> tuple[jax.Array, ...]:
    """One sequence, which leaves its state before each chosen row, and then those rows again as decodes."""
    heads, each = DeltaHeads(1, 1, 128, 128), jnp.arange(_FEW_ROWS)
    conv, gains = (
        jnp.asarray(_noise(7, *shape), x.dtype) for shape in ((heads.channels, heads.taps), (128,))
    )
    weights, state = (
        DeltaWeights(conv, jnp.full(1, -4.0), jnp.zeros(1), gains),
        backend.delta_state_type(_FEW_ROWS + 1, heads, x.dtype),
    )

    def run(x: jax.Array, runs: Runs, state: Any) -> Any:
        plan = backend.plan_delta(runs, len(x), decode_only=len(x) == _FEW_ROWS)
        return backend.delta_net(DeltaInputs(x), weights, state, plan, heads)

    starts = jnp.asarray(_CHOSEN)
    sources = jnp.where(each == 0, NO_SLOT, CARRIED)
    chain = Runs(starts, jnp.diff(starts, append=_ROWS), sources, each + 1, starts)
    whole, state = run(x, chain, jax.tree.map(jnp.zeros_like, state))
    few, _ = run(x[_CHOSEN], Runs(each, jnp.ones_like(each), each, each, starts), state)
    return whole, few, reference.delta_net(DeltaInputs(x), weights, heads)
