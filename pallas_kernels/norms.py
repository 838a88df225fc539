"""What backends share of their norms, in plain `jax.numpy`."""

import jax
import jax.numpy as jnp

from pallas_kernels.quantize import unfused


def gain(weight: jax.Array, offset: float) -> jax.Array:
    wide = weight.astype(jnp.float32)
    return wide + offset if offset else wide  # adding zero would turn -0 into 0


def add_normed(onto: jax.Array, normed: jax.Array, live: jax.Array, scale: jax.Array | None) -> jax.Array:
    """The rest of `Backend.add_norm`."""
    total = onto + unfused(normed.astype(jnp.float32)).astype(onto.dtype)
    if scale is not None:
        total = unfused(total.astype(jnp.float32) * scale.astype(jnp.float32)).astype(onto.dtype)
    return jnp.where(live > 0, total, onto)
