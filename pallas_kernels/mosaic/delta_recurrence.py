"""The delta net's recurrence, a token at a time, with the state in registers.

A matrix's values are independent, so blocks share them out, and even one sequence fills the SMs. Eight lanes
hold a value's keys. Prefill, decode and drafts differ in how they fetch tokens, but not in arithmetic.

Decoding is bound by the matrices' bytes. So a lone token mostly leaves them as they are, and waits in a
record of its block's own. The next runs take it in again, until one of them writes the matrices.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.delta import CATCH_UP, DeltaHeads, DeltaState
from pallas_kernels.mosaic.common import THREADS, Ref
from pallas_kernels.mosaic.delta_plan import DIM, GATE_COLUMNS, DeltaPlan
from pallas_kernels.mosaic.launch import Instructions
from pallas_kernels.mosaic.operands import await_copies, commit_copies
from pallas_kernels.mosaic.registers import (
    Place,
    Real,
    Word,
    constant,
    dot,
    fma,
    per_thread,
    read_words,
    write_words,
)
from pallas_kernels.mosaic.threads import barrier, launch, thread_index

_LANES = 8  # that share a value's keys. This alone orders the sums.
_DISTANCES = [1 << bit for bit in range(_LANES.bit_length() - 1)]
_VALUES = 2  # of a thread
_CHUNK = 4  # floats in 16 bytes
_KEYS = range(0, DIM, _LANES * _CHUNK)  # where a thread's chunks start, counted from its first
_BLOCK_VALUES = THREADS // _LANES * _VALUES
# In shared memory, a token is its q, its k, the block's part of its v, and its gates.
_K, _V, _GATES = DIM, 2 * DIM, 2 * DIM + _BLOCK_VALUES
_LINE = _GATES + _LANES * _CHUNK
_COUNT = _GATES + _CHUNK  # a record has each token from its k on, and here its first line has their count
_WAITING = CATCH_UP - 1
_STAGE_ROWS, _DECODE_STAGE_ROWS = 16, 4  # tokens that are fetched while as many are computed
_UNROLLED = 8

State = list[jax.Array]  # a thread's words, value by value


def waiting_type(slots: int, heads: DeltaHeads) -> jax.ShapeDtypeStruct:
    shape = slots, heads.width // _BLOCK_VALUES, _WAITING, _COUNT + _CHUNK - _K
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def delta_recurrence(
    tokens: jax.Array, pool: DeltaState, plan: DeltaPlan, heads: DeltaHeads, uses: Instructions
) -> tuple[jax.Array, DeltaState]:
    """Each row's float32 output, and the pool."""
    pieces = heads.width // _BLOCK_VALUES
    stage_rows = _DECODE_STAGE_ROWS if plan.decode_only else _STAGE_ROWS

    def recurrence_kernel(tokens_ref: Ref, queues_ref: Ref, runs_ref: Ref, *refs: Ref) -> None:
        pool_ref, waiting_ref, out_ref, smem = refs
        if plan.decode_only:
            uses.let_next_start()
        thread, block = thread_index(), lax.axis_index("block")
        queue, first_value = lax.div(block, pieces), lax.rem(block, pieces) * _BLOCK_VALUES
        lane, group = thread & (_LANES - 1), lax.div(thread, _LANES)
        # Each lane has the group's values in an order of its own, so that lanes trade them with no select.
        values = [group * _VALUES + (nth ^ (lane & (_VALUES - 1))) for nth in range(_VALUES)]
        chunks = [(first_value + value, lane * _CHUNK + key) for value in values for key in _KEYS]
        copied = thread * _CHUNK
        copied_from = _column_in_tokens(copied, first_value, heads)

        def fetch(row: jax.Array, end: jax.Array, stage: Any) -> None:
            count = jnp.where(copied <= _GATES, end - row, 0)
            places = stage * stage_rows, copied, row, copied_from, count
            per_thread(partial(_copy, stage_rows), [smem, tokens_ref], places, writes=True)
            commit_copies()

        def advance(
            size: int, line: Any, row: jax.Array, rows: Any, state: State, shown: bool = True
        ) -> State:
            """Through as many of the rows as make whole groups of `size`."""

            def one_group(nth: jax.Array, state: State) -> State:
                at, zero, writes = nth * size, row >> 31, (lane < _VALUES) & shown
                places = line + at, lane * _CHUNK, row + at, first_value + values[0], writes, zero
                words = *places, *values, *state
                return per_thread(partial(_steps, size), [out_ref, smem], words, len(state), writes=True)

            return lax.fori_loop(0, lax.div(rows, size), one_group, state)

        def record_of(slot: jax.Array) -> jax.Array:
            return (slot * pieces + lax.rem(block, pieces)) * _WAITING

        def catch_up(slot: jax.Array, most: jax.Array, state: State) -> tuple[State, jax.Array]:
            """Takes in the slot's waiting tokens, and counts them. Its record is stale where `most` is 0."""
            line, lines = 2 * stage_rows, jnp.where((copied >= _K) & (copied <= _COUNT), most, 0)
            places = line, copied, record_of(slot), copied - _K, lines
            per_thread(partial(_copy, _WAITING), [smem, waiting_ref], places, writes=True)
            commit_copies()
            await_copies(0)
            count = jnp.clip(read_words(smem, line, _COUNT, 1)[0], 0, most)
            return advance(1, line, count, count, state, shown=False), count

        def leave(slot: jax.Array, waits: jax.Array, waiting: jax.Array, state: State) -> None:
            """Either the matrix, or the run's only token after those that were `waiting`."""
            for i, (value, key) in enumerate(chunks):
                words = state[i * _CHUNK :][:_CHUNK]
                write_words(pool_ref, slot * heads.width + value, key, words, (slot >= 0) & ~waits)
            column = jnp.clip(copied, _K, _GATES)
            token = read_words(smem, 0, column, _CHUNK)
            write_words(
                waiting_ref, record_of(slot) + waiting, column - _K, token, waits & (column == copied)
            )
            count = jnp.where(waits, waiting + 1, 0)
            write_words(waiting_ref, record_of(slot), _COUNT - _K, [count], (slot >= 0) & (thread == 0))

        def one_run(run: jax.Array, state: State) -> State:
            first, count, source, target, most_waiting, waits = (runs_ref[run, i] for i in range(6))

            def one_stage(nth: jax.Array, state: State) -> State:
                row, line = first + nth * stage_rows, (nth & 1) * stage_rows
                await_copies(0)
                fetch(row + stage_rows, first + count, 1 - (nth & 1))
                rows = jnp.minimum(first + count - row, stage_rows)
                if plan.decode_only:
                    return advance(1, line, row, rows, state)
                state, done = advance(_UNROLLED, line, row, rows, state), rows & -_UNROLLED
                return advance(1, line + done, row + done, rows - done, state)

            fetch(first, first + count, 0)
            state, waiting = catch_up(source, most_waiting, state)
            state = lax.fori_loop(0, lax.div(count + stage_rows - 1, stage_rows), one_stage, state)
            leave(target, waits > 0, waiting, state)
            barrier()  # before the next run's tokens overwrite these
            return state

        def one_chain(turn: jax.Array) -> None:
            source, first_run, end_run = (queues_ref[queue, turn, i] for i in range(3))
            line = jnp.maximum(source, 0) * heads.width
            stored = [
                word for value, key in chunks for word in read_words(pool_ref, line + value, key, _CHUNK)
            ]
            lax.fori_loop(first_run, end_run, one_run, [jnp.where(source >= 0, word, 0) for word in stored])

        uses.await_inputs()
        pl.loop(0, queues_ref[queue, 0, 3])(one_chain)

    pool_ref, waiting_ref = jax.new_ref(pool.matrices), jax.new_ref(pool.waiting)
    out = launch(
        recurrence_kernel,
        (tokens, plan.queues, plan.runs, pool_ref, waiting_ref),
        jax.ShapeDtypeStruct((len(tokens), heads.width), jnp.float32),
        [plgpu.SMEM((2 * stage_rows + _WAITING, _LINE), jnp.float32)],
        name="delta_recurrence",
        grid={"block": len(plan.queues) * pieces},
    )
    return out, pool._replace(matrices=jax.freeze(pool_ref), waiting=jax.freeze(waiting_ref))


def _column_in_tokens(column: jax.Array, first_value: jax.Array, heads: DeltaHeads) -> jax.Array:
    """Of a column in shared memory."""
    head, keys = lax.div(first_value, DIM), heads.key * DIM
    query = lax.div(head, heads.group) * DIM
    start = query + column
    for at, source in (
        (_K, keys + query),
        (_V, 2 * keys + first_value),
        (_GATES, heads.channels + head * GATE_COLUMNS),
    ):
        start = jnp.where(column >= at, source + column - at, start)
    return start


def _copy(most: int, smem: Any, tokens: Any, line: Word, to: Word, row: Word, at: Word, count: Word) -> None:
    Place.at(smem, line, to).copy_lines(Place.at(tokens, row, at), most, count)


def _steps(count: int, out: Any, smem: Any, *words: Word) -> list[Word]:
    """While lowering: `count` tokens. After the places come the thread's values, and then its state."""
    line, key, row, column, writes, zero, *rest = words
    keys, gates, *values = (Place.at(smem, line, at) for at in (key, constant(0), *rest[:_VALUES]))
    size = DIM // _LANES
    shares: list[Real] = []
    state = [[Real(word) for word in rest[at : at + size]] for at in range(_VALUES, len(rest), size)]
    for nth in range(count):
        q, k = ([x for at in _KEYS for x in keys.further(nth, start + at).read(_CHUNK)] for start in (0, _K))
        v = [place.further(nth, _V).read(1)[0] for place in values]
        # Or ptxas leaves all outputs to the end, when they could fill the waits for the other lanes.
        v = [x.after(share, zero) for x, share in zip(v, shares, strict=True)] if shares else v
        state = _step(state, k, v, *gates.further(nth, _GATES).read(2))
        shares = [dot(held, q) for held in state]
        Place.at(out, row, column).further(nth).write([_first_total(shares)], writes)
    return [x.word for held in state for x in held]


def _step(state: list[list[Real]], k: list[Real], v: list[Real], decay: Real, beta: Real) -> list[list[Real]]:
    # Every later token waits for this sum. Two chains halve its latency, and the decay is applied after it.
    recalled = [dot(held[::2], k[::2]) + dot(held[1::2], k[1::2]) for held in state]
    for distance in _DISTANCES:
        others = (recalled[nth ^ distance % _VALUES] for nth in range(_VALUES))
        recalled = [x + other.of_lane(distance) for x, other in zip(recalled, others, strict=True)]
    updates = [fma(-decay, old, new) * beta for old, new in zip(recalled, v, strict=True)]
    return [
        [fma(key, update, x * decay) for x, key in zip(held, k, strict=True)]
        for held, update in zip(state, updates, strict=True)
    ]


def _first_total(shares: list[Real]) -> Real:
    """Of all lanes' shares of the thread's first value."""
    for distance in _DISTANCES:
        traded = zip(shares[::2], shares[1::2] or shares, strict=True)
        shares = [own + other.of_lane(distance) for own, other in traded]
    return shares[0]
