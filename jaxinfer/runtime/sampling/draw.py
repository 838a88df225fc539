"""Choosing tokens: the largest logit, after Gumbel noise for the rows that sample."""

import jax
import jax.numpy as jnp
from jax.extend.random import threefry2x32_p

from jaxinfer.engine.engine import NOT_FINITE
from jaxinfer.runtime.sampling.logits import floats, integers, tempered
from jaxinfer.runtime.seats import Option
from jaxinfer.runtime.step_rows import Targets
from pallas_kernels import elementary


def gumbel_noise(
    seed_low: jax.Array, seed_high: jax.Array, position: jax.Array, vocab_size: int
) -> jax.Array:
    """A function of (seed, position, token id) alone. The arguments are columns."""
    words = seed_low, seed_high, position, jnp.arange(vocab_size)
    bits, _ = threefry2x32_p.bind(*jnp.broadcast_arrays(*(word.view(jnp.uint32) for word in words)))
    # Large noise comes from small numbers, where floats are dense, so rare tokens keep their true odds.
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -elementary.log(-elementary.log1p(-uniform))


def greedy(logits: jax.Array) -> jax.Array:
    """Ties go to the lowest id."""
    return jnp.argmax(logits, 1)


def draw(
    tokens: jax.Array, logits: jax.Array, options: jax.Array, targets: Targets, *, noisy: bool
) -> tuple[jax.Array, jax.Array]:
    """Stores each row's token in its seat, where the next step finds it.

    The host gets NOT_FINITE in place of a token whose logits hold NaN or +inf. Such a value wins any argmax,
    so checking the largest logit and the drawn one is enough to find it.
    """
    scores, sound = logits, jnp.array(True)
    if noisy:
        seed = (integers(options, targets, column) for column in (Option.SEED_LOW, Option.SEED_HIGH))
        noise = gumbel_noise(*seed, targets.position[:, None], logits.shape[1])  # type: ignore[call-arg, arg-type]
        # Added to a huge logit, noise would be rounded away.
        peak = tempered(logits.max(1, keepdims=True), options, targets)
        perturbed = (tempered(logits, options, targets) - peak) + noise
        hot = floats(options, targets, Option.TEMPERATURE) > 0
        scores = jnp.where(hot & (integers(options, targets, Option.TOP_K) != 1), perturbed, logits)
        sound = jnp.isfinite(peak[:, 0])
    drawn = greedy(scores)
    sound &= jnp.isfinite(jnp.take_along_axis(logits, drawn[:, None], 1, mode="clip")[:, 0])
    seat = jnp.where(targets.seat < 0, len(tokens), targets.seat)
    return tokens.at[seat, targets.position].set(drawn, mode="drop"), jnp.where(sound, drawn, NOT_FINITE)
