"""What the delta net computes ahead of its recurrence. A warp takes one head's channels of a few rows.

Only a chain's first tile reads a slot's last inputs. It also writes the new ones, so no blocks race.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.delta import UNIT_EPS, DeltaHeads, DeltaInputs, DeltaWeights
from pallas_kernels.mosaic import registers, warps
from pallas_kernels.mosaic.common import THREADS, Ref
from pallas_kernels.mosaic.delta_plan import DIM, GATE_COLUMNS, DeltaPlan
from pallas_kernels.mosaic.launch import Instructions
from pallas_kernels.mosaic.registers import Place, Real, Word, per_thread, read_words, widened, write_words
from pallas_kernels.mosaic.threads import WARP, launch, thread_index

_CHANNELS = DIM // WARP  # of a thread
_WORDS = _CHANNELS // 2
Window = list[list[jax.Array]]  # a thread's inputs in consecutive rows


def delta_tokens(
    inputs: DeltaInputs,
    weights: DeltaWeights,
    recent: jax.Array,
    plan: DeltaPlan,
    heads: DeltaHeads,
    uses: Instructions,
) -> tuple[jax.Array, jax.Array]:
    """Each row's q, k, v and gates in float32, and `recent` with each run's last inputs."""
    kept, (gates, first_gate) = heads.taps - 1, inputs.gates_at(heads)
    pieces = pl.cdiv(heads.channels, THREADS * _CHANNELS)

    def tokens_kernel(
        x_ref: Ref,
        gates_ref: Ref,
        weight_refs: Any,
        tiles_ref: Ref,
        runs_ref: Ref,
        recent_ref: Ref,
        out_ref: Ref,
    ) -> None:
        if plan.decode_only:  # a long chain's blocks must not start on whichever SMs are free first
            uses.let_next_start()
        block = lax.axis_index("block")
        column = (lax.rem(block, pieces) * THREADS + thread_index()) * _CHANNELS
        is_real, column = column < heads.channels, jnp.minimum(column, heads.channels - _CHANNELS)
        head = lax.div(column, DIM)
        value_head = jnp.maximum(head - 2 * heads.key, 0)
        is_query, is_value = head < heads.key, head >= 2 * heads.key
        taps = read_words(weight_refs[0], column, 0, heads.taps * _WORDS)
        rates = [ref[value_head] for ref in weight_refs[1:]]
        uses.await_inputs()
        row, count, is_first, source, first_run, end_run = (
            tiles_ref[lax.div(block, pieces), i] for i in range(6)
        )

        # A slot keeps each key head's q, k and v together.
        key_head = jnp.where(is_value, lax.div(value_head, heads.group), lax.rem(head, heads.key))
        part = jnp.where(is_value, 2 + lax.rem(value_head, heads.group), lax.div(head, heads.key))

        def in_slot(slot: jax.Array, nth: int) -> tuple[Ref, jax.Array, jax.Array]:
            return recent_ref, (slot * heads.key + key_head) * kept + nth, part * DIM + lax.rem(column, DIM)

        def input_at(row: jax.Array) -> list[jax.Array]:
            return read_words(x_ref, jnp.maximum(row, 0), column, _WORDS)

        def earlier(nth: int) -> list[jax.Array]:
            stored = _either(
                source >= 0, read_words(*in_slot(jnp.maximum(source, 0), nth), _WORDS), [0] * _WORDS
            )
            return _either(is_first > 0, stored, input_at(row - kept + nth))

        def one_row(row: jax.Array, carry: Window) -> Window:
            following = input_at(jnp.minimum(row + 1, x_ref.shape[0] - 1))  # is under way while we work
            words = [row, column, is_real, is_query, is_value, *taps, *(word for x in carry for word in x)]
            per_thread(_convolve, [out_ref], words, writes=True)
            return [*carry[1:], following]

        def remember(before: Window, run: jax.Array) -> None:
            start, rows, _, target = (runs_ref[run, i] for i in range(4))
            last = [input_at(start + rows - kept + nth) for nth in range(kept)]
            for nth, words in enumerate(last):
                for old in range(nth + 1, kept):
                    words = _either(start + rows - row + nth == old, before[old], words)
                write_words(*in_slot(target, nth), words, is_real & (target >= 0))

        @pl.when(count > 0)
        def _() -> None:
            before, first = [earlier(nth) for nth in range(kept)], input_at(row)
            own_row = row + jnp.minimum(warps.lane(), count - 1)  # each lane makes one row's gates
            b, a = (
                gates_ref[own_row, first_gate + at + value_head]
                for at in (0, heads.gate_stride or heads.value)
            )
            wanted = is_real & is_value & (warps.lane() < count)
            bits = [lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32) for x in (b, a, *rates)]
            place = own_row, heads.channels + value_head * GATE_COLUMNS
            per_thread(_gates, [out_ref], [*place, wanted, *bits], writes=True)
            lax.fori_loop(row, row + count, one_row, [*before, first])
            pl.loop(first_run, jnp.where(is_first > 0, end_run, first_run))(lambda run: remember(before, run))

    recent_ref = jax.new_ref(recent)
    tokens = launch(
        tokens_kernel,
        (inputs.projected, gates, tuple(weights[:3]), plan.tiles, plan.runs, recent_ref),
        jax.ShapeDtypeStruct((len(gates), heads.channels + heads.value * GATE_COLUMNS), jnp.float32),
        name="delta_tokens",
        grid={"block": len(plan.tiles) * pieces},
    )
    return tokens, jax.freeze(recent_ref)


def _either(condition: jax.Array, words: list[Any], others: list[Any]) -> list[jax.Array]:
    return [jnp.where(condition, word, other) for word, other in zip(words, others, strict=True)]


def _gates(out: Any, row: Word, column: Word, wanted: Word, *bits: Word) -> None:
    b, a, a_log, dt_bias = map(Real, bits)
    decay = registers.exp(registers.exp(a_log) * registers.softplus(a + dt_bias), -1)
    Place.at(out, row, column).write([decay, registers.sigmoid(b)], wanted)


def _convolve(
    out: Any, row: Word, column: Word, wanted: Word, is_query: Word, is_value: Word, *words: Word
) -> None:
    """The words are each channel's taps, and then each tap's inputs."""
    count = len(words) // _CHANNELS
    taps, inputs = widened(words[: count * _WORDS]), widened(words[count * _WORDS :])
    totals = [registers.dot(taps[i * count :][:count], inputs[i::_CHANNELS]) for i in range(_CHANNELS)]
    values = [x * registers.sigmoid(x) for x in totals]
    to_unit = registers.rsqrt(registers.lanes_total(registers.dot(values, values), WARP) + UNIT_EPS)
    scale = registers.select(is_value, 1, to_unit * registers.select(is_query, DIM**-0.5, 1))
    Place.at(out, row, column).write([x * scale for x in values], wanted)
