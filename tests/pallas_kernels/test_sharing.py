"""Rows that read a common prefix together. The plan is checked on any machine, and the kernels on a GPU."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.backend import SEGMENT, Heads, SharedRange
from pallas_kernels.hopper import Hopper
from pallas_kernels.mosaic import shared_plan
from pallas_kernels.mosaic.decode_plan import plan_decode
from pallas_kernels.mosaic.head_sizes import BLOCK
from pallas_kernels.mosaic.shared_placement import place_shared
from pallas_kernels.mosaic.shared_plan import Item, SharedReads, SharedSizes
from pallas_kernels.mosaic.stored_state import unpacked
from pallas_kernels.sharing import PageTables, shared_ranges
from pallas_kernels.spans import Spans
from tests.pallas_kernels.harness import (
    GPU_BACKENDS,
    backend_named,
    jit,
    kernels_lowered,
    normal,
    same_bits,
    shaped,
)
from tests.pallas_kernels.prefix_trees import as_table, random_tree, tree_of


def lowest_keys(positions, window):
    return np.maximum(np.array(positions) - (window or 10**9) + 1, 0)


def planned(pages, positions, page_size, sizes):
    ranges = shared_ranges(PageTables(pages, positions, page_size), BLOCK)
    return SharedReads(ranges, lowest_keys(positions, sizes.heads.window), sizes)


def test_nested_prefixes_are_cut_at_segments_and_end_at_blocks():
    prefixes = [(700, [0, 1, 2, 3, 4, 5]), (900, [0, 1]), (2100, [2, 3]), (255, [6, 7])]
    lengths = [950, 950, 2200, 2100, 700, 710, 300, 300]
    assert shared_ranges(PageTables(tree_of(prefixes, lengths, 16), lengths, 16), BLOCK) == [
        SharedRange([0, 1, 2, 3, 4, 5], 0, 512),
        SharedRange([0, 1], 512, 896),
        SharedRange([4, 5], 512, 640),
        SharedRange([2, 3], 512, 2048),
    ]


def test_a_row_shares_no_key_past_its_own_position():
    pages = [list(range(20))] * 3  # as a request and its drafts do
    assert shared_ranges(PageTables(pages, [1151, 1152, 1153], 64), BLOCK) == [
        SharedRange([0, 1, 2], 0, 1024),
        SharedRange([1, 2], 1024, 1152),
    ]


def read_symbolically(reads, sizes, pages, positions, page_size):
    """Follows the plan as the kernels do. For each row, its segments in the order of their fold, each as
    the (block, page) pairs that it saw. Also returns the keys that were fetched."""
    plan, lowest = sizes.unpack(reads.numbers), lowest_keys(positions, sizes.heads.window)
    memory, fetched = {}, 0

    def blocks(row, holder, first, end):
        visible = range(max(first, lowest[row]) // BLOCK, -(-end // BLOCK)) if lowest[row] < end else []
        return [(block, pages[holder][block * BLOCK // page_size]) for block in visible]

    def fold(folded, state):
        assert not folded or len(state) <= 1, "the fold is not associative"
        return folded + state

    assert plan.lanes[0] == 0 and (np.diff(plan.lanes) >= 0).all()
    for fields, members in zip(plan.items[: plan.lanes[-1]], plan.members, strict=False):
        item = Item(*fields)
        assert item.first % SEGMENT == 0 == item.end % BLOCK
        fetched += item.end - item.first
        for index, row in enumerate(members[: item.members]):
            folded, place = [], index // sizes.share * sizes.queries + index % sizes.share * sizes.heads.group
            for start in range(item.first, item.end, SEGMENT):
                seen = blocks(row, members[0], start, min(start + SEGMENT, item.end))
                folded = fold(folded, [seen] * bool(seen))
                if start // SEGMENT >= item.first_stored:
                    slab = item.slab + start // SEGMENT - item.first_stored
                    assert slab < sizes.slabs and slab * sizes.slab_rows + place not in memory
                    memory[slab * sizes.slab_rows + place], folded = folded, []
            assert not folded

    results = []
    for row, position in enumerate(positions):
        (first, count), (end, fold_place, open_place) = plan.parts[row], plan.resume[row]
        if count > 1:
            assert fold_place not in memory and fold_place + 64 <= sizes.state_count
            memory[fold_place] = []
            for place in plan.states[first : first + count]:
                memory[fold_place] = fold(memory[fold_place], memory[place])
        folded, opened = ([] if place < 0 else memory[place] for place in (fold_place, open_place))
        assert len(opened) <= 1 and end <= position
        begin = max(end, lowest[row])
        fetched += position + 1 - begin
        for start in range(begin - begin % SEGMENT, position + 1, SEGMENT):
            own = blocks(row, row, max(start, begin), min(start + SEGMENT, position + 1))
            folded, opened = fold(folded, [(opened or [[]])[0] + own]), []
        results.append(folded)
    return results, fetched


@pytest.mark.parametrize("most_slabs", [4096, 80])
@pytest.mark.parametrize(
    "heads",
    [Heads(32, 8, 128), Heads(28, 4, 128, 700), Heads(4, 4, 64), Heads(6, 2, 512), Heads(64, 1, 64, 37)],
    ids=str,
)
def test_on_random_trees_each_row_folds_its_own_segments_in_order(heads, most_slabs, monkeypatch):
    monkeypatch.setattr(shared_plan, "MOST_SLABS", most_slabs)
    saved = 0
    for seed in range(30):
        rows, page_size = (8, 64, 256)[seed % 3], (16, 64, 128, 8)[seed % 4]
        pages, positions = random_tree(seed, rows - seed % 5, page_size)
        sizes = SharedSizes(rows, heads, max(positions) + 1, 132)
        reads, alone = planned(pages, positions, page_size, sizes), SharedReads([], np.zeros(0, int), sizes)
        results, fetched = read_symbolically(reads, sizes, pages, positions, page_size)
        expected, fetched_alone = read_symbolically(alone, sizes, pages, positions, page_size)
        assert results == expected, seed
        saved += (count := reads.keys_saved(lowest_keys(positions, heads.window)))
        assert heads.window or count == fetched_alone - fetched
    assert saved > 0


@pytest.mark.parametrize(
    ("groups", "size", "prefix"), [(16, 16, 2048), (1, 64, 16384), (3, 80, 5000), (3, 2, 122880)]
)
def test_the_lanes_get_equal_shares(groups, size, prefix):
    prefixes = [(prefix, range(group * size, (group + 1) * size)) for group in range(groups)]
    positions, sizes = [prefix + 9] * (groups * size), SharedSizes(256, Heads(32, 8, 128), 131072, 132)
    plan = sizes.unpack(planned(tree_of(prefixes, positions, 64), positions, 64, sizes).numbers)
    loads = np.diff(np.pad((plan.items[:, 1] - plan.items[:, 0]).cumsum(), (1, 0))[plan.lanes])
    assert prefix / 16 <= loads.max() <= loads.mean() + SEGMENT


def test_under_a_window_a_pack_reads_through_the_table_that_has_freed_the_least():
    planned_at, positions = (
        [2100, 2050, 2080],
        np.int32([2101, 2090, 2081, 0, 0, 0, 0, 0]),
    )  # drafts reordered them
    sizes, order = SharedSizes(8, Heads(32, 8, 128, 700), 4096, 132), np.arange(8, dtype=np.int32)
    numbers = planned(tree_of([(2048, range(3))], planned_at, 64), planned_at, 64, sizes).numbers
    placed = place_shared(
        jnp.asarray(numbers), Spans(*map(jnp.asarray, (order + 10, order, positions, order < 3, 3))), sizes
    )
    assert set(placed.sequences[: placed.plan.lanes[-1]].tolist()) == {12}


def final_states(backend, heads, q, cache, table, spans, numbers):
    """Before the division and the rounding, which would hide most differences."""
    rows, length, shared, resume = len(q), table.shape[1] * cache.shape[3], None, None
    kernel = backend.decode_kernel(heads, rows, resumes=numbers is not None)
    if numbers is not None:
        sizes = SharedSizes(rows, heads, length, backend.attention_kernels(heads).sharers)
        placed = place_shared(numbers, spans, sizes)
        shared, resume = backend.attend_shared(q, cache, table, placed), placed.plan.resume
    work = plan_decode(spans, rows, length, heads, kernel.workers, spare=0, resume=resume).work
    work = work.at[:, 4].set(work[:, 0])
    states = kernel.attend_parts(q, cache, table, work, None, shared, None)
    return unpacked(states[:, :, : heads.group], heads.dim)


HEADS = [Heads(32, 8, 128), Heads(14, 2, 128, window=700), Heads(2, 2, 64), Heads(12, 1, 64, window=37)]
HEADS += [Heads(16, 4, 64, scale=0.07), Heads(16, 1, 128), Heads(40, 1, 128)]
HEADS += [Heads(2, 2, 96), Heads(6, 2, 256, window=700), Heads(5, 1, 512)]


@pytest.mark.gpu_sharing
@pytest.mark.parametrize("name", GPU_BACKENDS)
@pytest.mark.parametrize("heads", HEADS, ids=str)
@pytest.mark.parametrize("rows", [16, 64])  # on Hopper, each resumes in another kernel
def test_shared_reads_leave_the_same_float32_states(rows, heads, name):
    backend, page_size = backend_named(name), 16 if heads.dim == 64 else 64
    attend, width = jit(partial(final_states, backend, heads)), 16384 // page_size
    q = normal(0, rows, heads.kv, heads.group + -heads.group % 8, heads.dim, scale=2)
    cache = jax.random.normal(
        jax.random.key(0), (2**17 // page_size, 2, heads.kv, page_size, heads.dim), q.dtype
    )
    saved = []
    for seed in range(8):
        live = rows - (rows - 8) // 7 * seed
        pages, positions = random_tree(seed, live, page_size, longest_branch=1500 if seed % 2 else 3000)
        table = np.zeros((rows, width), np.int32)
        table[:live, : as_table(pages).shape[1]] = as_table(pages) % len(cache)
        order = np.arange(rows, dtype=np.int32)  # sequence s is in the table's last row but s
        spans = Spans(order[::-1], order, np.resize(np.int32(positions), rows), order * 0 + 1, np.int32(live))
        sizes = SharedSizes(rows, heads, 16384, backend.attention_kernels(heads).sharers)
        reads = planned(pages, positions, page_size, sizes)
        saved.append(reads.keys_saved(np.zeros(live, int)))
        for row, lowest in enumerate(lowest_keys(positions, heads.window)):
            table[row, : lowest // page_size] = 0  # freed
        apart, together = (attend(q, cache, table[::-1], spans, work) for work in (None, reads.numbers))
        for expected, found in zip(apart, together, strict=True):
            expected, found = np.asarray(expected)[:live], np.asarray(found)[:live]
            assert np.isfinite(expected).all() and same_bits(expected, found), seed
    assert heads.window or np.count_nonzero(saved) >= 6  # a small tree may share nothing


@pytest.mark.parametrize("heads", [Heads(28, 4, 128), Heads(9, 3, 64, window=600)], ids=str)
def test_shared_reads_lower_for_cuda(heads):
    backend, ints = Hopper(132), partial(shaped, dtype=jnp.int32)

    def attend(q, cache, table, spans, numbers):
        plan = backend.plan_attention(spans, 8, heads, 4096, decode_only=True, shared=numbers)
        return backend.attention(q, cache, table, plan, heads)

    args = shaped(8, heads.kv, 8, heads.dim), backend.cache_type(64, 64, heads, "bfloat16"), ints(8, 64)
    numbers = backend.plan_sharing([], np.zeros(0, int), 8, heads, 4096).numbers
    assert kernels_lowered(attend, *args, Spans(*[ints(8)] * 4, ints()), numbers) == 4
