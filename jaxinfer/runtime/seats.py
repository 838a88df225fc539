"""What the device knows about each running request: one row, its seat, in a few int32 tables.

Lengths, tokens, pages and sampling options live here, so a step's input is only who runs and how far. The
host writes a seat when it admits a request, and after that only adds pages.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.engine.request import Request
from jaxinfer.engine.scheduler import Step
from jaxinfer.runtime.layout import Layout
from jaxinfer.sampling_params import MAX_BAD_WORDS, MAX_LOGIT_BIAS, MAX_STOP_TOKEN_IDS

MAX_BAD_WORD_TOKENS = 32
BAD_WORD_SPELLINGS = 2 * MAX_BAD_WORDS
MAX_EARLY_BANNED = 2 * MAX_STOP_TOKEN_IDS  # room for the checkpoint's EOS ids too
WRITE_BUCKETS = (512, 4096, 32768)


class Option(IntEnum):
    """Columns of `Seats.options`. Floats are stored as their bits."""

    PROMPT_LENGTH = 0
    MIN_LENGTH = 1
    SEED_LOW = 2
    SEED_HIGH = 3
    TOP_K = 4
    HAS_ALLOWED = 5
    BIAS_COUNT = 6
    EARLY_BANNED_COUNT = 7
    BAD_WORD_COUNT = 8
    TEMPERATURE = 9
    LOG_MIN_P = 10
    TOP_P = 11
    REPETITION_PENALTY = 12
    FREQUENCY_PENALTY = 13
    PRESENCE_PENALTY = 14
    # Lists start at these columns.
    BIAS_IDS = 15
    BIAS_VALUES = BIAS_IDS + MAX_LOGIT_BIAS
    EARLY_BANNED = BIAS_VALUES + MAX_LOGIT_BIAS
    BAD_WORDS = EARLY_BANNED + MAX_EARLY_BANNED  # each from its last token to its first, then -1s
    ALLOWED = BAD_WORDS + BAD_WORD_SPELLINGS * MAX_BAD_WORD_TOKENS  # one bit for each token id


class Seats(NamedTuple):
    # Two columns: the positions that have their KV, and those up to the last imported one.
    computed: jax.Array
    tokens: jax.Array
    pages: jax.Array
    options: jax.Array
    window_pages: tuple[jax.Array, ...] = ()

    @classmethod
    def of(cls, tables: Sequence[jax.Array]) -> "Seats":
        computed, tokens, pages, options, *window_pages = tables
        return cls(computed, tokens, pages, options, tuple(window_pages))


def options_width(vocab_size: int) -> int:
    return Option.ALLOWED + -(-vocab_size // 32)


def table_widths(layout: Layout, vocab_size: int) -> tuple[int, ...]:
    length, pages = layout.table_length, layout.table_length // layout.limits.page_size
    return 2, length, pages, options_width(vocab_size), *[pages] * len(layout.limits.windows)


def write_cells(seats: Seats, cells: jax.Array) -> Seats:
    """`cells` is seats, columns and values. Columns count through the tables side by side."""
    seat, column, value = cells
    written, start = [], 0
    for table in jax.tree.leaves(seats):
        width = table.shape[1]
        own_column = jnp.where(column < start, width, column - start)
        written.append(table.at[seat, own_column].set(value, mode="drop"))
        start += width
    return Seats.of(written)


def cells_for(step: Step, widths: tuple[int, ...], vocab_size: int) -> np.ndarray:
    """The writes that must precede this step."""
    _, tokens, pages, options, *windows = np.cumsum((0, *widths[:-1])).tolist()
    grown = [(r.progress.seat, pages + index, r.progress.pages[index]) for r, index in step.grown]
    for number, start in enumerate(windows):
        grown += [(r.progress.seat, start + i, r.progress.window_pages[number][i]) for r, i in step.grown]
    writes = [np.array(grown, np.int32).reshape(-1, 3).T]
    for span in step.admitted:
        request, progress = span.request, span.request.progress
        assert progress.seat is not None
        values = {0: [span.position, progress.imported], tokens: request.token_ids, pages: progress.pages}
        values.update(zip(windows, progress.window_pages, strict=True))
        values |= {
            options + column: numbers for column, numbers in option_columns(request, vocab_size).items()
        }
        for start, numbers in values.items():
            cells = np.empty((3, len(numbers)), np.int32)
            cells[0], cells[1], cells[2] = progress.seat, np.arange(start, start + len(numbers)), numbers
            writes.append(cells)
    return np.concatenate(writes, axis=1)


def option_columns(request: Request, vocab_size: int) -> dict[int, np.ndarray]:
    asked, params = request.asked, request.asked.params
    bias = params.logit_bias or {}
    early_banned = sorted(asked.early_banned_ids) if params.min_tokens else []
    integers = {
        Option.PROMPT_LENGTH: asked.prompt_length,
        Option.MIN_LENGTH: min(asked.prompt_length + params.min_tokens, asked.max_length),
        Option.SEED_LOW: request.seed % 2**32,
        Option.SEED_HIGH: (request.seed >> 32) % 2**32,
        Option.TOP_K: min(params.top_k, vocab_size),
        Option.HAS_ALLOWED: params.allowed_token_ids is not None,
        Option.BIAS_COUNT: len(bias),
        Option.EARLY_BANNED_COUNT: len(early_banned),
        Option.BAD_WORD_COUNT: len(asked.bad_words),
    }
    floats = {
        Option.TEMPERATURE: params.temperature,
        Option.LOG_MIN_P: math.log(params.min_p) if params.min_p else -math.inf,
        Option.TOP_P: params.top_p,
        Option.REPETITION_PENALTY: params.repetition_penalty,
        Option.FREQUENCY_PENALTY: params.frequency_penalty,
        Option.PRESENCE_PENALTY: params.presence_penalty,
    }
    scalars = np.empty(Option.BIAS_IDS, np.int32)
    scalars.view(np.uint32)[list(integers)] = list(integers.values())
    scalars.view(np.float32)[list(floats)] = list(floats.values())
    writes: dict[int, np.ndarray] = {0: scalars}
    if bias:
        writes[Option.BIAS_IDS] = np.array(list(bias))
        writes[Option.BIAS_VALUES] = np.array(list(bias.values()), np.float32).view(np.int32)
    if early_banned:
        writes[Option.EARLY_BANNED] = np.array(early_banned)
    if asked.bad_words:
        padded = [word[::-1] + [-1] * (MAX_BAD_WORD_TOKENS - len(word)) for word in asked.bad_words]
        writes[Option.BAD_WORDS] = np.ravel(padded)
    if params.allowed_token_ids is not None:
        allowed = np.zeros(vocab_size + -vocab_size % 32, bool)
        allowed[params.allowed_token_ids] = True
        writes[Option.ALLOWED] = np.packbits(allowed, bitorder="little").view("<i4")
    return writes
