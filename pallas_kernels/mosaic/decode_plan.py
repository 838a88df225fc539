"""How the keys of a step's one-token rows are cut into parts for the SMs. No cut changes a bit."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.backend import SEGMENT, Heads
from pallas_kernels.spans import Spans, expand, running_total

# Parts beyond one a row. A full pool has fewer segments, unless requests share long prefixes.
SPARE_PARTS = 1024


class DecodePlan(NamedTuple):
    # A row for each part: row, sequence, first key, last key, its state, number of parts. A row's only
    # part has no state (-1), since it needs no fold. After shared reads, its two states to resume follow.
    work: jax.Array
    parts: jax.Array  # for each row: its first state, and how many it has


def plan_decode(
    spans: Spans,
    rows: int,
    max_length: int,
    heads: Heads,
    sms: int,
    spare: int = SPARE_PARTS,
    resume: jax.Array | None = None,
) -> DecodePlan:
    """Cut each row's keys into parts, longest first.

    The fold goes first to last, so only a row's first part can hold several segments. It holds as many as
    still leave the SMs balanced, and more if the spare parts run out. A row in one part saves its fold,
    which is worth some imbalance. `resume` is a `SharedPlan`'s.
    """
    spare = min(spare, rows * ((max_length - 1) // SEGMENT))
    live, position = spans.is_decode[:rows], spans.position[:rows]
    lowest = spans.first_visible(heads.window)[:rows]
    if resume is not None:
        lowest = jnp.maximum(lowest, resume[:, 0])
    segments = jnp.where(live, position // SEGMENT - lowest // SEGMENT + 1, 0)
    per_sm = segments.sum() * heads.kv // sms
    together = jnp.where(segments <= per_sm // 2, segments, jnp.maximum(1, per_sm // 8))
    granted = jnp.minimum(running_total(jnp.maximum(segments - together, 0)), spare)
    counts = live + granted - jnp.pad(granted[:-1], (1, 0))

    state, used = jnp.arange(rows + spare), counts.sum()
    row, part = expand(counts, len(state))
    last_segment = (position // SEGMENT + 1 - counts)[row] + part
    first_key = jnp.where(part == 0, lowest[row], last_segment * SEGMENT)
    last_key = jnp.minimum(position[row], (last_segment + 1) * SEGMENT - 1)
    target = jnp.where(counts[row] > 1, state, -1)
    work = [row, spans.sequence[row], first_key, last_key, target, jnp.broadcast_to(used, state.shape)]
    if resume is not None:
        work += [jnp.where(part == 0, resume[row, column], -1) for column in (1, 2)]
    # Rows that share a prefix then read its pages at the same time, and all but one find them in L2.
    order = jnp.lexsort((first_key, jnp.where(state < used, first_key - last_key, 1)))
    longest_first = jnp.stack(work, axis=1)[order]
    return DecodePlan(longest_first, jnp.stack([running_total(counts) - counts, counts], axis=1))
