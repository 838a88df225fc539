"""The gated delta net over a `PageTree`: with a backend's bits, and in a form that has a gradient."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import reference
from pallas_kernels.backend import Backend
from pallas_kernels.delta import NO_SLOT, DeltaHeads, DeltaInputs, DeltaWeights, Runs
from pallas_kernels.page_tree import PageTree

STATE_BYTES = 2**28  # the gradient takes as many heads at a time as have this much state in all their pages
_product = partial(jnp.einsum, precision="highest")


def exact_delta_net(
    backend: Backend, inputs: DeltaInputs, weights: DeltaWeights, tree: PageTree, heads: DeltaHeads
) -> jax.Array:
    """Pages between two forks are one run. Each fork has a slot, and a round takes the runs past n forks."""
    (rows, _), dtype, pages = inputs.projected.shape, inputs.projected.dtype, len(tree.end)
    page, parent, page_size = jnp.arange(pages), tree.parent, rows // pages
    children = (parent == page[:, None]).sum(1)
    is_fork, is_first = children > 1, (parent < 0) | (children[parent] > 1)
    last = lax.cummin(jnp.where(children == 1, pages, page), reverse=True)
    slot = jnp.where(is_fork, jnp.cumsum(is_fork) - 1, NO_SLOT)
    level = (tree.sees & is_fork).sum(1) - is_fork
    source = jnp.where(parent < 0, NO_SLOT, slot[parent])

    def one_round(nth: jax.Array, carry: Any) -> Any:
        count = jnp.where(is_first & (level == nth), (last + 1 - page) * page_size, 0)
        runs = Runs(page * page_size, count, source, slot[last], position=(tree.sees.sum(1) - 1) * page_size)
        plan = backend.plan_delta(runs, rows, decode_only=False)
        out, state = backend.delta_net(inputs, weights, carry[1], plan, heads)
        return jnp.where(jnp.repeat(level == nth, page_size)[:, None], out, carry[0]), state

    # There are more leaves than forks. The barrier keeps the pool inside any loop around this.
    pool = jax.tree.map(jnp.zeros_like, backend.delta_state_type(max(1, pages // 2), heads, dtype))
    pool, _ = lax.optimization_barrier((pool, inputs))
    return lax.fori_loop(0, level.max() + 1, one_round, (jnp.zeros((rows, heads.width), dtype), pool))[0]


def _through_page(state: jax.Array, page: Any) -> jax.Array:
    """From the state before a page to the state after it."""
    fresh, reads, writes, decay = page
    updates = fresh - _product("gtk,gvk->gtv", reads, state)
    return state * decay[:, None, None] + _product("gtv,gtk->gvk", updates, writes)


def _page(pages: Any, nth: jax.Array) -> Any:
    return jax.tree.map(lambda x: x[nth], pages)


@jax.custom_vjp
def _first_states(pages: Any, parent: jax.Array) -> jax.Array:
    """The state before each page. JAX's own gradient of this loop would keep all of them for every turn."""
    (count, group, _, value_dim), key_dim = pages[0].shape, pages[1].shape[-1]

    def one(nth: jax.Array, states: jax.Array) -> jax.Array:
        state = _through_page(states[parent[nth]], _page(pages, parent[nth]))
        return states.at[nth].set(jnp.where(parent[nth] < 0, 0, state))

    return lax.fori_loop(1, count, one, jnp.zeros((count, group, value_dim, key_dim), jnp.float32))


def _first_states_forward(pages: Any, parent: jax.Array) -> tuple[jax.Array, Any]:
    states = _first_states(pages, parent)
    return states, (pages, parent, states)


def _first_states_backward(saved: Any, d_states: jax.Array) -> tuple[Any, None]:
    pages, parent, states = saved

    def one(sums: Any, nth: jax.Array) -> tuple[Any, None]:
        at, d_state = parent[nth], jnp.where(parent[nth] < 0, 0, sums[0][nth])
        parts = jax.vjp(_through_page, states[at], _page(pages, at))[1](d_state)
        return jax.tree.map(lambda total, part: total.at[at].set(total[at] + part), sums, parts), None

    sums = d_states, jax.tree.map(jnp.zeros_like, pages)
    return lax.scan(one, sums, jnp.arange(1, len(parent)), reverse=True)[0][1], None


_first_states.defvjp(_first_states_forward, _first_states_backward)


def _key_head(parent: jax.Array, tokens: Any) -> jax.Array:
    """The recurrence with a page's tokens solved together. Its value heads are the axis g."""
    q, k, v, log_decay, beta = tokens  # [pages, t, k] twice, [pages, g, t, v], and [pages, g, t] twice
    since_start, seen = jnp.cumsum(log_decay, axis=-1), jnp.tri(q.shape[1], dtype=bool)
    between = jnp.exp(jnp.where(seen, since_start[..., None] - since_start[..., None, :], -jnp.inf))
    kept, beta = jnp.exp(since_start)[..., None], beta[..., None]
    overlaps = jnp.tril(beta * between * _product("ptk,psk->pts", k, k)[:, None], -1)
    solve = partial(lax.linalg.triangular_solve, overlaps, left_side=True, lower=True, unit_diagonal=True)
    fresh, reads = jnp.split(solve(beta * jnp.concatenate([v, kept * k[:, None]], -1)), [v.shape[-1]], -1)
    states = _first_states((fresh, reads, between[:, :, -1, :, None] * k[:, None], kept[:, :, -1, 0]), parent)
    updates = fresh - _product("pgtk,pgvk->pgtv", reads, states)
    within = _product("pgts,pgsv->pgtv", between * _product("ptk,psk->pts", q, k)[:, None], updates)
    return kept * _product("ptk,pgvk->pgtv", q, states) + within


def plain_delta_net(
    inputs: DeltaInputs, weights: DeltaWeights, tree: PageTree, heads: DeltaHeads, take_rows: Any
) -> jax.Array:
    channels, z, b, a = inputs.parts(heads)
    parent, pages, kept = tree.parent, len(tree.end), heads.taps - 1
    by_page = channels.reshape(pages, -1, heads.channels)
    before = take_rows(by_page[:, -kept:].reshape(pages, -1), jnp.maximum(parent, 0))
    before = jnp.where(parent[:, None] < 0, 0, before).reshape(pages, kept, -1)
    padded, gates = jnp.concatenate([before, by_page], 1), (x.reshape(pages, -1, heads.value) for x in (b, a))
    q, k, v, log_decay, beta = jax.vmap(partial(reference.delta_tokens, weights, heads))(padded, *gates)

    def by_key_head(x: jax.Array) -> jax.Array:
        return jnp.moveaxis(x.reshape(pages, -1, heads.key, heads.group, *x.shape[3:]), (2, 3), (0, 2))

    tokens = jnp.moveaxis(q, 2, 0), jnp.moveaxis(k, 2, 0), *map(by_key_head, (v, log_decay, beta))
    most = max(1, STATE_BYTES // (4 * pages * heads.group * heads.value_dim * heads.key_dim))
    together = max(n for n in range(1, heads.key + 1) if heads.key % n == 0 and n <= most)
    out = lax.map(jax.checkpoint(partial(_key_head, parent)), tokens, batch_size=together)
    return reference.delta_output(jnp.moveaxis(out, (0, 2), (2, 3)), z, weights, heads)
