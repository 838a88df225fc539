"""What every backend offers. `reference.py` says what each op computes.

A row of an output depends on the same row of the inputs alone, bit for bit. Rows from `live` on are
padding: they may hold anything, NaN included, and an op may leave anything in them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.adapters import Adapters, Deltas
from pallas_kernels.delta import DeltaHeads, DeltaInputs, DeltaState, DeltaWeights, Runs
from pallas_kernels.four_bit import FourBit
from pallas_kernels.page_tree import Attended, PageTree
from pallas_kernels.quantize import Quantizer, Rows
from pallas_kernels.routing import Routes, Routing
from pallas_kernels.spans import KeyRanges, Spans

SEGMENT = 512  # keys that share one online softmax; segments are folded first to last
EMPTY = -1e30  # the maximum of no scores
SKIP_PADDING_FROM = 512  # from this many rows, a matmul does no work for padding


@dataclass(frozen=True)
class Heads:
    query: int
    kv: int
    dim: int
    window: int | None = None  # a query sees this many keys, its own included
    scale: float | None = None  # of the scores, if not 1 / sqrt(dim)
    fp8: bool = False  # whether keys and values are stored as E4M3

    @property
    def group(self) -> int:
        return self.query // self.kv

    @property
    def log2_scale(self) -> float:
        """What takes a query's product with a key to a score in log2 units."""
        log2_e = math.log2(math.e)
        return log2_e / math.sqrt(self.dim) if self.scale is None else log2_e * self.scale


class Projection(NamedTuple):
    """A packed weight, and the vectors that go with its rows. Those applied together are of one kind.

    A layer's experts are stacked along a first axis of each.
    """

    weight: jax.Array
    bias: jax.Array | None = None
    scale: jax.Array | None = None  # float32, if the weight has 8 bits: [out], or what `pack_scales` gives
    sums: jax.Array | None = None  # int32, if the input has a zero point


Weight = Projection | FourBit


class HeadNorm(NamedTuple):
    """RMSNorm over each head."""

    weight: jax.Array | None  # without one, the gain is 1
    eps: float
    offset: float = 0.0  # is added to the weight, in float32


class KVScales(NamedTuple):
    """What a layer's FP8 keys and values are divided by before they are rounded. Each is one float32."""

    key: jax.Array
    value: jax.Array


class Projected(NamedTuple):
    """A step's queries, keys and values, and what is still to be applied to them."""

    qkv: jax.Array  # [rows, all their heads, dim]. Any heads after the values are ignored.
    rope: jax.Array  # each row's cosines, then its sines. If a head is wider, the rest of it does not turn.
    q_norm: HeadNorm | None = None
    k_norm: HeadNorm | None = None
    v_norm: HeadNorm | None = None
    scales: KVScales | None = None

    @property
    def norms(self) -> tuple[HeadNorm | None, ...]:
        return self.q_norm, self.k_norm, self.v_norm


class State(NamedTuple):
    """A softmax under way, in float32."""

    acc: jax.Array  # the weighted sum of values
    top: jax.Array  # the largest score, as a whole number in log2 units
    total: jax.Array  # the sum of weights


class SharedRange(NamedTuple):
    """One-token rows whose keys from `first` up to `end` are in the same pages."""

    rows: list[int]
    first: int
    end: int


class SharedWork(Protocol):
    """How a backend reads some shared ranges once for all their rows."""

    @property
    def numbers(self) -> np.ndarray:
        """Flat int32, for `plan_attention`. Its size depends on the step's bucket alone."""

    def keys_saved(self, lowest: np.ndarray) -> int:
        """How many are not read again, given the first key that each row sees."""


class Backend(Protocol):
    name: ClassVar[str]
    chunk_alignment: ClassVar[int]  # a span that is not a decode row starts at a multiple of this
    shared_block: ClassVar[int]  # rows can share reads of whole blocks of this many keys, unless it is 0
    tree_page: ClassVar[int]  # the rows in a page of a `PageTree`
    extra_buckets: ClassVar[tuple[int, ...]]  # sizes of step that pay, beside the powers of two
    checks_card: ClassVar[bool]  # whether every model's kernels are tried at first on a kind of device
    opaque: ClassVar[bool]  # whether XLA cannot see into the ops, so that its options cannot move their bits

    def starts_early(self, rows: int, down_weight: jax.ShapeDtypeStruct) -> bool:
        """Whether to compile layers with such an MLP, or experts, with `early_start`. It changes no bit."""

    def pack(self, weight: jax.Array) -> jax.Array:
        """An `[out, in]` or `[experts, out, in]` weight in the layout that the ops below take."""

    def pack_scales(self, scale: jax.Array) -> jax.Array:
        """Block FP8's `[out, blocks]` scales, or a stack of them, likewise.

        On a GPU, each `BLOCK_OUTPUTS` outputs must have the same.
        """

    def pack_four_bit(self, weight: FourBit, onto: jax.Array | None = None) -> FourBit:
        """Likewise. A backend may move the scales and zeros into `weight`'s array.

        If one of the three is None, it then stays as in `onto`, which is that array from an earlier call.
        """

    def embed(self, weight: jax.Array, ids: jax.Array) -> jax.Array:
        """Rows of a packed weight."""

    def quantize(self, x: jax.Array, quantizer: Quantizer, live: jax.Array) -> Rows: ...

    def plan_adapters(self, slots: jax.Array, count: int, live: jax.Array) -> Any:
        """The work list that all layers share. Each row has one of `count` slots, or `NO_ADAPTER`."""

    def narrow(self, x: jax.Array, adapters: Sequence[Adapters], plan: Any, live: jax.Array) -> Deltas:
        """The adapters' first half, for the layers that one of the next three ops applies to `x`."""

    def linear(
        self,
        x: Rows,
        projections: Sequence[Weight],
        live: jax.Array,
        out_dtype: DTypeLike,
        multiplier: float = 1.0,
        deltas: Deltas | None = None,
    ) -> jax.Array:
        """The projections of `x`, side by side, each times `multiplier` before it is rounded.

        `x` is quantised if and only if the weights have 8 bits, and in blocks if they are. `deltas` are added
        in float32, before the multiplier.
        """

    def add_linear(
        self,
        onto: jax.Array,
        x: Rows,
        projection: Weight,
        live: jax.Array,
        multiplier: float = 1.0,
        deltas: Deltas | None = None,
    ) -> jax.Array:
        """`onto` plus what `linear` gives. From `SKIP_PADDING_FROM` rows up, `live=0` adds nothing."""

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
        """`activation(gate(x)) * up(x)`. The other activation is "gelu", in its tanh form."""

    def route(self, logits: jax.Array, routing: Routing, live: jax.Array) -> Routes:
        """From float32 logits, whose columns past the experts are padding. Ties go to the lowest id.

        Padding rows go `NOWHERE`. A row with a NaN gets real experts, and weights that are NaN.
        """

    def expert_swiglu(
        self,
        x: Rows,
        gate: Weight,
        up: Weight,
        routes: Routes,
        out_dtype: DTypeLike,
        activation: str = "silu",
    ) -> jax.Array:
        """`swiglu` of each row with each of its experts: a row for each pair, of which `live * k` are live.

        Experts may also have gpt-oss's activation, "clamped".
        """

    def expert_linear(self, x: Rows, projection: Weight, routes: Routes, out_dtype: DTypeLike) -> jax.Array:
        """Each pair's row of `x`, through that pair's expert."""

    def combine(
        self,
        results: jax.Array,
        weights: jax.Array,
        live: jax.Array,
        multiplier: float = 1.0,
        onto: jax.Array | None = None,
    ) -> jax.Array:
        """Each row's pairs, times their weights and `multiplier`, added in order in float32 and rounded.

        That is added to `onto` as in `add_linear`.
        """

    def rms_norm(
        self,
        x: jax.Array,
        weight: jax.Array,
        eps: float,
        live: jax.Array,
        quantizer: Quantizer | None = None,
        offset: float = 0.0,
    ) -> Any:
        """Rounded, and then perhaps quantised. The gain is `weight + offset`, in float32."""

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
        """`(onto + rms_norm(x)) * scale`, rounded at each step. `live=0` acts as in `add_linear`."""

    def cache_type(self, pages: int, page_size: int, heads: Heads, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        """One layer's KV cache, which must start as zeros."""

    def rotate_and_store(
        self, projected: Projected, slots: jax.Array, cache: jax.Array, heads: Heads
    ) -> tuple[jax.Array, jax.Array]:
        """The queries, laid out for the ops below, and the cache with each row's K and V in its slot.

        The queries carry the keys' scale, if there is one. The values' is for the caller to apply.
        """

    def plan_sharing(
        self, ranges: Sequence[SharedRange], lowest: np.ndarray, rows: int, heads: Heads, max_length: int
    ) -> SharedWork:
        """On the host, for up to `rows` one-token rows. None of them will see a key before its `lowest`."""

    def plan_attention(
        self,
        spans: Spans,
        rows: int,
        heads: Heads,
        max_length: int,
        decode_only: bool,
        shared: jax.Array | None = None,
    ) -> Any:
        """The work list that all layers of a step with such heads share. `shared` changes no bit."""

    def attention(
        self,
        q: jax.Array,
        cache: jax.Array,
        page_table: jax.Array,
        plan: Any,
        heads: Heads,
        sinks: jax.Array | None = None,
    ) -> jax.Array:
        """Causal attention, as `[rows, heads, dim]`. The rows' own keys are in the cache already.

        `sinks` has a logit for each query head, which joins the denominator after a row's last fold.
        """

    def attention_gradients(self, attended: Attended, tree: PageTree, heads: Heads) -> tuple[jax.Array, ...]:
        """Those of Q, K and V, for an even number of pages with no padding. Their bits follow the packing."""

    def attend_ranges(
        self, q: jax.Array, cache: jax.Array, page_table: jax.Array, ranges: KeyRanges, heads: Heads
    ) -> State:
        """Each head's state for each range, which lies inside one segment. An empty range gives garbage."""

    def normalise(
        self, state: State, heads: Heads, dtype: DTypeLike, sinks: jax.Array | None = None
    ) -> jax.Array:
        """What `attention` makes of the fold of all a row's segments."""

    def sigmoid_gate(self, x: jax.Array, projected: jax.Array, live: jax.Array) -> jax.Array:
        """`x` times the sigmoid of as many of `projected`'s last columns."""

    def delta_state_type(self, slots: int, heads: DeltaHeads, dtype: DTypeLike) -> DeltaState:
        """One layer's pool, which may start with anything in it."""

    def plan_delta(self, runs: Runs, rows: int, decode_only: bool) -> Any:
        """The work list that all delta nets of a step share. `decode_only` says that runs are short."""

    def delta_net(
        self, inputs: DeltaInputs, weights: DeltaWeights, state: DeltaState, plan: Any, heads: DeltaHeads
    ) -> tuple[jax.Array, DeltaState]:
        """What the output projection takes, and the pool. No bit depends on how tokens are cut into runs."""
