"""What the GPU backends have in common: all but the kernels that use the tensor cores."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels.backend import Heads, Projected, SharedRange, State
from pallas_kernels.delta import DeltaHeads, DeltaInputs, DeltaState, DeltaWeights, Runs, pool_type
from pallas_kernels.kv_cache import INTERLEAVED
from pallas_kernels.mosaic import combine, delta_plan, fold, gates, norm, rotary
from pallas_kernels.mosaic.attention import AttentionKernels, DecodeKernel
from pallas_kernels.mosaic.decode_plan import DecodePlan, plan_decode
from pallas_kernels.mosaic.delta_plan import DeltaPlan
from pallas_kernels.mosaic.delta_recurrence import delta_recurrence, waiting_type
from pallas_kernels.mosaic.delta_tokens import delta_tokens
from pallas_kernels.mosaic.head_sizes import BLOCK, acc_width
from pallas_kernels.mosaic.linear_ops import LinearOps
from pallas_kernels.mosaic.shared_placement import Placed, place_shared
from pallas_kernels.mosaic.shared_plan import SharedReads, SharedSizes
from pallas_kernels.mosaic.stored_state import unpacked
from pallas_kernels.page_tree import Attended, PageTree
from pallas_kernels.portable.attention_gradients import attention_gradients
from pallas_kernels.quantize import Quantizer
from pallas_kernels.spans import KeyRanges, Spans

Plan = tuple[Placed | None, DecodePlan | None, Any]  # for shared keys, for one-token rows and for chunks


class GpuBackend(LinearOps):
    """Activations are bfloat16, weights have 16 or 8 bits, and queries are `grouped`."""

    shared_block: ClassVar[int] = BLOCK
    extra_buckets: ClassVar[tuple[int, ...]] = (192,)
    opaque: ClassVar[bool] = True

    @abstractmethod
    def attention_kernels(self, heads: Heads) -> AttentionKernels: ...

    @abstractmethod
    def decode_kernel(self, heads: Heads, rows: int, resumes: bool) -> DecodeKernel:
        """For so many one-token rows, which perhaps resume from shared reads. The choice changes no bit."""

    def rms_norm(
        self,
        x: jax.Array,
        weight: jax.Array,
        eps: float,
        live: jax.Array,
        quantizer: Quantizer | None = None,
        offset: float = 0.0,
    ) -> Any:
        return norm.rms_norm(x, weight, eps, offset, live, quantizer, self.instructions)

    def add_norm(
        self,
        onto: jax.Array,
        x: jax.Array,
        weight: jax.Array,
        eps: float,
        live: jax.Array,
        offset: float = 0.0,
        scale: jax.Array | None = None,
    ) -> jax.Array:
        return norm.add_norm(onto, x, weight, eps, offset, scale, live, self.instructions)

    def combine(
        self,
        results: jax.Array,
        weights: jax.Array,
        live: jax.Array,
        multiplier: float = 1.0,
        onto: jax.Array | None = None,
    ) -> jax.Array:
        return combine.combine(results, weights, live, multiplier, onto, self.instructions)

    def cache_type(self, pages: int, page_size: int, heads: Heads, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        shape = pages, 2, heads.kv, page_size, heads.dim
        return jax.ShapeDtypeStruct(shape, INTERLEAVED if heads.fp8 else dtype)

    def rotate_and_store(
        self, projected: Projected, slots: jax.Array, cache: jax.Array, heads: Heads
    ) -> tuple[jax.Array, jax.Array]:
        return rotary.rotate_and_store(projected, slots, cache, heads, self.instructions)

    def plan_sharing(
        self, ranges: Sequence[SharedRange], lowest: np.ndarray, rows: int, heads: Heads, max_length: int
    ) -> SharedReads:
        sharers = self.attention_kernels(heads).sharers
        return SharedReads(ranges, lowest, SharedSizes(rows, heads, max_length, sharers))

    def plan_attention(
        self,
        spans: Spans,
        rows: int,
        heads: Heads,
        max_length: int,
        decode_only: bool,
        shared: jax.Array | None = None,
    ) -> Plan:
        kernels = self.attention_kernels(heads)
        chunks = None if decode_only else kernels.plan_chunks(spans, rows)
        if spans.decodes is None:
            return None, None, chunks
        front = min(rows, len(spans.row))
        sizes = SharedSizes(front, heads, max_length, kernels.sharers)
        placed = None if shared is None else place_shared(shared, spans, sizes)
        resume = placed.plan.resume if placed else None
        workers = self.decode_kernel(heads, front, resumes=bool(placed)).workers
        return placed, plan_decode(spans, front, max_length, heads, workers, resume=resume), chunks

    def attention(
        self,
        q: jax.Array,
        cache: jax.Array,
        page_table: jax.Array,
        plan: Plan,
        heads: Heads,
        sinks: jax.Array | None = None,
    ) -> jax.Array:
        (placed, decodes, chunks), kernels = plan, self.attention_kernels(heads)
        out = None if chunks is None else kernels.attend_chunks(q, cache, page_table, chunks, sinks)
        if decodes is None:
            assert out is not None
            return out
        shared = self.attend_shared(q, cache, page_table, placed) if placed else None
        return self.decode(q, cache, page_table, decodes, heads, out, shared, sinks)

    def attend_shared(
        self, q: jax.Array, cache: jax.Array, page_table: jax.Array, placed: Placed
    ) -> jax.Array:
        """The states that the plan's `resume` names."""
        plan, heads = placed.plan, placed.sizes.heads
        states = self.attention_kernels(heads).attend_slabs(q, cache, page_table, placed)
        return fold.fold_shared(states, plan.states, plan.parts, plan.resume, heads, self.instructions)

    def decode(
        self,
        q: jax.Array,
        cache: jax.Array,
        page_table: jax.Array,
        plan: DecodePlan,
        heads: Heads,
        into: jax.Array | None = None,
        shared: jax.Array | None = None,
        sinks: jax.Array | None = None,
    ) -> jax.Array:
        """The rows that do not decode keep what they hold in `into`. The plan resumes from `shared`."""
        rows, width = len(plan.parts), acc_width(heads.dim)
        kernel = self.decode_kernel(heads, rows, resumes=shared is not None)
        in_place = into is not None and heads.dim == width
        out_ref = jax.new_ref(into if in_place else lax.empty((rows, heads.query, width), q.dtype))
        states = kernel.attend_parts(q, cache, page_table, plan.work, out_ref, shared, sinks)
        fold.fold_parts(states, plan.parts, heads, out_ref, sinks, fewest=2, uses=self.instructions)
        out = jax.freeze(out_ref)[:, :, : heads.dim]
        if into is None or in_place:
            return out
        decodes = jnp.where(plan.parts[:, 1] > 0, jnp.arange(rows), len(q))
        return into.at[decodes].set(out, mode="drop", unique_indices=True)

    def attention_gradients(self, attended: Attended, tree: PageTree, heads: Heads) -> tuple[jax.Array, ...]:
        """In XLA, since only the forward pass's bits are promised."""
        return attention_gradients(attended, tree, heads, most_rows=512)

    def attend_ranges(
        self, q: jax.Array, cache: jax.Array, page_table: jax.Array, ranges: KeyRanges, heads: Heads
    ) -> State:
        state, used = jnp.arange(len(ranges.row)), (ranges.first <= ranges.last).sum()
        work = jnp.stack([*ranges, state, jnp.broadcast_to(used, state.shape)], axis=1)
        longest_first = work[jnp.argsort(ranges.first - ranges.last)]
        kernel = self.decode_kernel(heads, len(q), resumes=False)
        states = kernel.attend_parts(q, cache, page_table, longest_first, None, None, None)
        return unpacked(states[:, :, : heads.group].reshape(len(work), heads.query, -1), heads.dim)

    def normalise(
        self, state: State, heads: Heads, dtype: DTypeLike, sinks: jax.Array | None = None
    ) -> jax.Array:
        return fold.normalise(state, heads, dtype, sinks, self.instructions)

    def sigmoid_gate(self, x: jax.Array, projected: jax.Array, live: jax.Array) -> jax.Array:
        return gates.sigmoid_gate(x, projected, live, self.instructions)

    def delta_state_type(self, slots: int, heads: DeltaHeads, dtype: DTypeLike) -> DeltaState:
        return pool_type(slots, heads, dtype)._replace(waiting=waiting_type(slots, heads))

    def plan_delta(self, runs: Runs, rows: int, decode_only: bool) -> DeltaPlan:
        return delta_plan.plan_delta(runs, rows, decode_only)

    def delta_net(
        self,
        inputs: DeltaInputs,
        weights: DeltaWeights,
        state: DeltaState,
        plan: DeltaPlan,
        heads: DeltaHeads,
    ) -> tuple[jax.Array, DeltaState]:
        assert delta_plan.suits(heads) and weights.conv.dtype == inputs.projected.dtype == jnp.bfloat16
        tokens, recent = delta_tokens(inputs, weights, state.recent, plan, heads, self.instructions)
        out, state = delta_recurrence(tokens, state._replace(recent=recent), plan, heads, self.instructions)
        normed = gates.gated_norm(out, inputs.projected, weights.norm, plan.live, heads, self.instructions)
        return normed, state
