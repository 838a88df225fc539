"""Pieces that the Hopper kernels share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.backend import Heads

Ref = Any  # Pallas has no public type for a kernel's references
THREADS = 128  # of a warpgroup
WGMMA_ROWS = 64
ROW_GROUP = 8  # swizzled copies start at, and move, whole groups of rows


def let_next_start() -> None:
    """Once all blocks have called this, the next kernel may start, and fetch its weights while we work.

    Its blocks then take the SMs in the order in which ours end. A tall matmul can be a third slower so, most
    likely because the blocks that read the same tile at the same time are no longer neighbours.
    """
    plgpu.griddepcontrol_launch_dependents()


def await_inputs() -> None:
    """Until the kernels before this one have ended. Every thread calls it before its first write, and
    before it relies on anything but weights."""
    plgpu.griddepcontrol_wait()


def grouped(x: jax.Array, heads: Heads) -> jax.Array:
    """`[rows, heads, n]` as `[rows, kv_heads, whole groups of rows, n]`."""
    by_group = x.reshape(len(x), heads.kv, heads.group, -1)
    return jnp.pad(by_group, [(0, 0), (0, 0), (0, -heads.group % ROW_GROUP), (0, 0)])


def swizzled(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Shared memory in the layout that the tensor cores and the copy engine both read."""
    size = jnp.dtype(dtype).itemsize
    swizzle = plgpu.find_swizzle(shape[-1] * size * 8)
    transforms = plgpu.TilingTransform((ROW_GROUP, swizzle // size)), plgpu.SwizzleTransform(swizzle)
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def compiler_params(**options: Any) -> plgpu.CompilerParams:
    # approx_math selects the hardware's exp2, which is exact on whole numbers.
    return plgpu.CompilerParams(approx_math=True, **options)


def call_kernel(
    body: Callable[..., None],
    inputs: Sequence[Any],
    out_type: Any,
    scratch: Sequence[Any] = (),
    *,
    name: str,
    params: plgpu.CompilerParams,
    **mesh: Any,
) -> Any:
    """Runs `body(*inputs, outputs, *scratch)`. Inputs and outputs are trees, which may hold None.

    An input that is a `jax.Ref` is written in place, which `plgpu.kernel` refuses in JAX 0.10.
    """
    tree: Any = jax.tree.structure((inputs, out_type))

    def kernel(*refs: Ref) -> None:
        in_refs, out_refs = tree.unflatten(refs)
        pl.run_scoped(
            partial(body, *in_refs, out_refs), *scratch, collective_axes=mesh.get("thread_name", ())
        )

    options: dict[str, Any] = {"mesh": plgpu.Mesh(**mesh, kernel_name=name), "compiler_params": params}
    results = pl.kernel(kernel, out_type=jax.tree.leaves(out_type), name=name, **options)(
        *jax.tree.leaves(inputs)
    )
    return jax.tree.unflatten(jax.tree.structure(out_type), results)


def load_as(ref: Ref, layout: Any) -> jax.Array:
    """From global memory straight into a register layout."""
    index: list[Any] = [()] if jax.__version_info__ < (0, 11) else []
    return plgpu.load(ref, *index, layout=layout, optimized=False)


def store_to(ref: Ref, value: jax.Array) -> None:
    """From any register layout. JAX 0.12 refuses a plain store that is not of the fastest kind."""
    if jax.__version_info__ < (0, 12):
        ref[...] = value
    else:
        plgpu.store(ref, value, optimized=False)  # type: ignore[attr-defined]


def deal(items: jax.Array, sm: jax.Array, sms: int) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
    """How many items this SM gets, and a function that gives its nth.

    Items are dealt back and forth over the SMs, which balances the load if they are sorted by size.
    """

    def item_at(nth: jax.Array) -> jax.Array:
        return nth * sms + jnp.where(nth & 1, sms - 1 - sm, sm)

    whole_laps = lax.div(items, sms)
    return whole_laps + (item_at(whole_laps) < items).astype(jnp.int32), item_at
