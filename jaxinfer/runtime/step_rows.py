"""A step's rows: the few numbers that the host sends, and what the device derives from them."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.engine.scheduler import SeatSpan
from pallas_kernels.spans import Spans


class Targets(NamedTuple):
    """For each row of logits, the token that it predicts. Padding has a negative seat."""

    seat: jax.Array
    position: jax.Array


def pack_batch(spans: Sequence[SeatSpan], decodes: int, capacity: int) -> np.ndarray:
    batch = np.zeros(1 + 4 * capacity, np.int32)
    batch[0] = decodes
    batch[1:].reshape(4, -1).T[: len(spans)] = np.array(spans, np.int32).reshape(-1, 4)
    return batch


class StepRows:
    def __init__(self, batch: jax.Array, computed: jax.Array, rows: int, decode_only: bool) -> None:
        seat, first_row, count, shift = batch[1:].reshape(4, -1)
        self.spans = Spans(seat, first_row, computed[seat, 0] + shift, count, batch[0])
        span, offset = (jnp.arange(rows), 0) if decode_only else self.spans.locate(rows)
        self.real = offset < count[span]
        self.seat = seat[span]
        self.ahead = shift[span] + offset  # how far the row is past its seat's computed tokens
        self.position = jnp.where(self.real, self.spans.position[span] + offset, 0)
        self.live = (first_row + count).max()


def slots_of(
    pages: jax.Array, seat: jax.Array, position: jax.Array, real: jax.Array, page_size: int
) -> jax.Array:
    """Where the KV of these positions goes: page times page size, plus the offset. Padding gets -1."""
    return jnp.where(real, pages[seat, position // page_size] * page_size + position % page_size, -1)
