"""What single threads do, which Pallas has no words for: each may read or write a place of its own.

Kernels here are lowered by lane, where a scalar is one register in each thread. So a scalar that is computed
from `thread_index` differs between threads. It may index a reference, but must not steer a branch or a loop.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm, vector

from pallas_kernels.mosaic.common import Ref
from pallas_kernels.mosaic.launch import call_kernel

WARP = 32


def launch(body: Callable[..., None], *args: Any, **options: Any) -> Any:
    """`call_kernel`, for a body that places every `barrier` itself."""
    lane = plgpu.LoweringSemantics.Lane
    return call_kernel(
        body,
        *args,
        lowering_semantics=lane,
        unsafe_no_auto_barriers=True,
        reduction_scratch_bytes=0,
        **options,
    )


def inline(
    emit: Callable[..., Any],
    refs: Sequence[Ref] = (),
    scalars: Sequence[Any] = (),
    arrays: Sequence[tuple[jax.Array, Any]] = (),
    returns: Any = None,
    writes: bool = False,
) -> Any:
    """Runs `emit` while the kernel is lowered, on the references, the int32 scalars, and then the arrays.

    Each array comes with its layout. If `returns` describes an array, `emit` gives its registers in order.
    If it `writes`, then only to the first reference.
    """
    ref_types = [_ref_type(writes and i == 0) for i in range(len(refs))]
    types = ref_types, [plgpu.Layout.WG_SPLAT(())] * len(scalars), [x[1] for x in arrays]

    @plgpu.inline_mgpu(arg_types=types, return_type=returns)
    def run(_: Any, refs: Any, scalars: Any, arrays: Any) -> Any:
        registers = emit(*refs, *(scalar.registers.item() for scalar in scalars), *arrays)
        return None if returns is None else _array(registers, returns)

    return run(list(refs), [jnp.int32(scalar) for scalar in scalars], [x[0] for x in arrays])


def _ref_type(written: bool) -> Any:
    """JAX 0.12 refuses a kernel that might write to its inputs."""
    options: dict[str, Any] = {"write": written} if hasattr(plgpu.RefType, "write") else {}
    return plgpu.RefType(**options)


def _array(registers: Sequence[Any], kind: Any) -> Any:
    layout = kind.layout.to_mgpu()
    register_type = layout.registers_element_type(utils.dtype_to_ir_type(kind.dtype))
    typed = np.array([utils.bitcast(register, register_type) for register in registers], object)
    return mgpu.FragmentedArray(
        _registers=typed.reshape(layout.registers_shape(kind.shape)),
        _layout=layout,
        _is_signed=utils.is_signed(kind.dtype),
    )


def thread_index() -> jax.Array:
    """Within the block."""
    kind = plgpu.ShapeDtypeStruct((), jnp.dtype("int32"), plgpu.Layout.WG_SPLAT(()))
    return inline(lambda: [mgpu.thread_idx()], returns=kind)


def barrier() -> None:
    """For all threads of the block, which then see each other's writes."""
    inline(gpu.barrier)


def address(ref: Any, line: Any, column: Any) -> Any:
    """While lowering: a pointer into a reference that is seen as lines, each as long as its last axis."""
    kind = ir.MemRefType(ref.type)
    size, i64, i8 = utils.bytewidth(kind.element_type), *map(ir.IntegerType.get_signless, (64, 8))
    line, column = arith.extsi(i64, line), arith.extsi(i64, column)
    element = arith.addi(arith.muli(line, mgpu.c(kind.shape[-1], i64)), column)
    pointer = utils.memref_ptr(ref)
    if not utils.is_smem_ref(ref):
        pointer = llvm.addrspacecast(llvm.PointerType.get(address_space=1), pointer)
    return utils.getelementptr(pointer, [arith.muli(element, mgpu.c(size, i64))], i8)


class Places(NamedTuple):
    """The line and the column in memory of each element of an array. A negative line means none.

    A register holds two neighbours, which must be neighbours in memory too, from an even column on.
    """

    lines: jax.Array
    columns: jax.Array
    layout: Any = plgpu.Layout.WGMMA

    def _each(self, lines: Any, columns: Any) -> list[tuple[Any, Any, Any]]:
        firsts = ([vector.extract(pair, [], [0]) for pair in x.registers.flat] for x in (lines, columns))
        return [
            (arith.cmpi(arith.CmpIPredicate.sge, line, mgpu.c(0, line.type)), line, column)
            for line, column in zip(*firsts, strict=True)
        ]

    def read(self, ref: Ref) -> jax.Array:
        """An element with no place gets any value."""

        def emit(ref: Any, *places: Any) -> list[Any]:
            pair = ir.VectorType.get((2,), ref.type.element_type)
            return [
                llvm.load(pair, address(ref, arith.select(real, line, mgpu.c(0, line.type)), column))
                for real, line, column in self._each(*places)
            ]

        kind = plgpu.ShapeDtypeStruct(self.lines.shape, ref.dtype, self.layout)
        return inline(emit, [ref], arrays=[(x, self.layout) for x in self[:2]], returns=kind)

    def write(self, ref: Ref, values: jax.Array) -> None:
        def emit(ref: Any, values: Any, *places: Any) -> None:
            for pair, (real, line, column) in zip(values.registers.flat, self._each(*places), strict=True):
                pointer, bits = address(ref, line, column), utils.bitwidth(pair.type)
                store = f"st.{'shared' if utils.is_smem_ref(ref) else 'global'}.b{bits} [$0], $1;"
                word = utils.bitcast(pair, ir.IntegerType.get_signless(bits))
                utils.inline_ptx(store, pointer, word, predicate=real)

        inline(
            emit, [ref], arrays=[(x, self.layout) for x in (values.astype(ref.dtype), *self[:2])], writes=True
        )


def indices(shape: tuple[int, ...], layout: Any = plgpu.Layout.WGMMA) -> list[jax.Array]:
    """Each element's row and column."""
    return [plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout) for axis in (0, 1)]
