"""The stages that turn raw logits into the distribution that a token is drawn from, in vLLM's order.

Each is its own program, and runs only if some row needs it. It leaves the other rows' bits alone. A stage
reads a row's history from its seat and keeps no state, so scoring a token sees what drawing it saw.

The temperature needs no stage of its own: the filters and the draw scale the logits as they read them. No
stage hides a NaN or a +inf, by which the draw and the report know that the model's values overflowed.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxinfer.runtime.sampling.logprobs import row_sums, total_weight
from jaxinfer.runtime.seats import BAD_WORD_SPELLINGS, MAX_BAD_WORD_TOKENS, MAX_EARLY_BANNED, Option
from jaxinfer.runtime.step_rows import Targets
from jaxinfer.sampling_params import MAX_LOGIT_BIAS
from pallas_kernels import elementary

_LARGEST = np.finfo(np.float32).max
_MASS_BITS = 30  # top-p counts probability in units of 2**-30


def integers(options: jax.Array, targets: Targets, column: int, count: int = 1) -> jax.Array:
    return options.at[targets.seat[:, None], column + jnp.arange(count)].get(mode="clip")


def floats(options: jax.Array, targets: Targets, column: int, count: int = 1) -> jax.Array:
    return integers(options, targets, column, count).view(jnp.float32)


def _saturated(changed: jax.Array, logits: jax.Array) -> jax.Array:
    """Logits that are not finite, being banned or faulty, stay as they are. The others stay finite."""
    return jnp.where(jnp.isfinite(logits), jnp.clip(changed, -_LARGEST, _LARGEST), logits)


def _only(kept: jax.Array, logits: jax.Array) -> jax.Array:
    return jnp.where(~kept & (logits < jnp.inf), -jnp.inf, logits)


def tempered(logits: jax.Array, options: jax.Array, targets: Targets) -> jax.Array:
    """A product keeps the logits' order on every device, so the largest may be found before scaling."""
    temperature = floats(options, targets, Option.TEMPERATURE)
    scaled = _saturated(logits * (1 / temperature), logits)
    return jnp.where((temperature == 0) | (temperature == 1), logits, scaled)


def _unpacked(masks: jax.Array, vocab_size: int) -> jax.Array:
    bits = masks[:, :, None] >> jnp.arange(32, dtype=jnp.int32)
    return (bits & 1).reshape(len(masks), -1)[:, :vocab_size] == 1


def keep_masked(logits: jax.Array, masks: jax.Array) -> jax.Array:
    """Grammars. The host makes a mask for each row, where token t is bit t % 32 of int32 number t // 32."""
    return _only(_unpacked(masks, logits.shape[1]), logits)


def constrain(logits: jax.Array, options: jax.Array, tokens: jax.Array, targets: Targets) -> jax.Array:
    """allowed_token_ids, logit_bias, min_tokens and bad_words."""
    rows, vocab_size = logits.shape
    row, position = jnp.arange(rows)[:, None], targets.position[:, None]

    def read(column: int, count: int = 1) -> jax.Array:
        return integers(options, targets, column, count)

    def listed(ids: jax.Array, count_column: int, applies: jax.Array | bool = True) -> jax.Array:
        return jnp.where((jnp.arange(ids.shape[1]) < read(count_column)) & applies, ids, vocab_size)

    allowed = _unpacked(read(Option.ALLOWED, -(-vocab_size // 32)), vocab_size)
    logits = _only(allowed | (read(Option.HAS_ALLOWED) == 0), logits)

    biased = listed(read(Option.BIAS_IDS, MAX_LOGIT_BIAS), Option.BIAS_COUNT)
    biases = floats(options, targets, Option.BIAS_VALUES, MAX_LOGIT_BIAS)
    logits = logits.at[row, biased].add(biases, mode="drop")

    too_early = position < read(Option.MIN_LENGTH)
    early = listed(read(Option.EARLY_BANNED, MAX_EARLY_BANNED), Option.EARLY_BANNED_COUNT, too_early)
    words = read(Option.BAD_WORDS, BAD_WORD_SPELLINGS * MAX_BAD_WORD_TOKENS)
    words = words.reshape(rows, BAD_WORD_SPELLINGS, -1)
    before = position - jnp.arange(1, MAX_BAD_WORD_TOKENS)
    recent = jnp.where(before >= read(Option.PROMPT_LENGTH), tokens[targets.seat[:, None], before], -1)
    begun = ((words[:, :, 1:] == recent[:, None]) | (words[:, :, 1:] == -1)).all(-1)
    banned = jnp.hstack([early, listed(words[:, :, 0], Option.BAD_WORD_COUNT, begun)])
    return logits.at[row, banned].add(-jnp.inf, mode="drop")


def penalise(
    logits: jax.Array, options: jax.Array, tokens: jax.Array, targets: Targets, *, history: int
) -> jax.Array:
    """No row's position is past `history`."""
    rows, vocab_size = logits.shape
    row, index = jnp.arange(rows)[:, None], jnp.arange(history)
    past = tokens.at[targets.seat[:, None], index].get(mode="clip")
    in_prompt = index < integers(options, targets, Option.PROMPT_LENGTH)
    in_output = ~in_prompt & (index < targets.position[:, None])
    # The lowest bit says that the prompt has a token, and the others count it in the output.
    seen = jnp.zeros(logits.shape, jnp.int32)
    seen = seen.at[row, jnp.where(in_prompt, past, vocab_size)].set(1, mode="drop")
    seen = seen.at[row, jnp.where(in_output, past, vocab_size)].add(2, mode="drop")

    repetition, frequency, presence = (
        floats(options, targets, column)
        for column in (Option.REPETITION_PENALTY, Option.FREQUENCY_PENALTY, Option.PRESENCE_PENALTY)
    )
    changed = jnp.where(logits > 0, logits / repetition, logits * repetition)
    changed -= jnp.where(seen > 1, frequency * (seen >> 1), 0)
    changed -= jnp.where(seen > 1, presence, 0)
    return jnp.where(seen > 0, _saturated(changed, logits), logits)


def keep_min_p(logits: jax.Array, options: jax.Array, tokens: jax.Array, targets: Targets) -> jax.Array:
    peak = tempered(logits.max(1, keepdims=True), options, targets)
    floor = peak + floats(options, targets, Option.LOG_MIN_P)
    return _only(tempered(logits, options, targets) >= floor, logits)


def keep_top_k(
    logits: jax.Array, options: jax.Array, tokens: jax.Array, targets: Targets, *, wide: bool
) -> jax.Array:
    k = integers(options, targets, Option.TOP_K)
    bits = jnp.where(logits == 0, 0, logits.view(jnp.uint32))
    keys = jnp.where(bits >> 31 == 1, ~bits, bits | np.uint32(2**31))  # ordered as the floats are
    # With k = 1 the row is drawn greedily, and needs no filter.
    return _only((k <= 1) | (keys >= _cutoff(keys, np.uint32(1), k.astype(jnp.uint32), 32, wide)), logits)


def keep_top_p(
    logits: jax.Array, options: jax.Array, tokens: jax.Array, targets: Targets, *, wide: bool
) -> jax.Array:
    p = floats(options, targets, Option.TOP_P)
    peak = tempered(logits.max(1, keepdims=True), options, targets)
    weights = elementary.exp(tempered(logits, options, targets) - peak)
    masses = jnp.round(weights * ((2**_MASS_BITS - 128) / total_weight(weights))).astype(jnp.uint32)
    masses = lax.optimization_barrier(masses)  # computed once, not in every round of the search
    total = masses.sum(1, keepdims=True)
    needed = jnp.clip(jnp.ceil(total.astype(jnp.float32) * p).astype(jnp.uint32), 1, total)
    return _only((p == 1) | (masses >= _cutoff(masses, masses, needed, _MASS_BITS, wide)), logits)


def temper(logits: jax.Array, options: jax.Array, tokens: jax.Array, targets: Targets) -> jax.Array:
    """Spells out the distribution that the draw implies, for a report of processed logprobs."""
    best = jnp.arange(logits.shape[1]) == jnp.argmax(logits, 1, keepdims=True)
    kept = best | (integers(options, targets, Option.TOP_K) != 1)
    return _only(kept, tempered(logits, options, targets))


def _cutoff(
    keys: jax.Array, masses: jax.Array | np.uint32, needed: jax.Array, bits: int, wide: bool
) -> jax.Array:
    """The largest key whose mass, with all those above it, reaches `needed`. Ties with it all survive.

    Integers add up in any order. A wide search settles several bits each time it reads them, which suits
    a GPU, and finds the same key.
    """

    def settle(found: jax.Array, shift: jax.Array | int, digits: int) -> jax.Array:
        unit = jnp.uint32(1) << jnp.uint32(shift)
        above = [jnp.where(keys >= found + np.uint32(digit) * unit, masses, 0) for digit in range(1, digits)]
        return found + jnp.sum(jnp.stack(row_sums(above)) >= needed, 0, jnp.uint32) * unit

    found = jnp.zeros_like(needed)
    if not wide:
        return lax.fori_loop(0, bits, lambda i, found: settle(found, bits - 1 - i, 2), found)
    for top in range(bits, 0, -3):
        found = settle(found, max(top - 3, 0), 2 ** min(top, 3))
    return found
