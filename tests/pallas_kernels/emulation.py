"""Calls the mosaic kernels with no GPU: each is compiled for an absent card, and run by `ptx_machine.py`."""

import contextlib
import os
import re
import tempfile
from functools import partial
from unittest import mock

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import core, utils
from jaxlib.mlir import ir

from pallas_kernels.mosaic.threads import inline, ptx
from tests.pallas_kernels.ptx_machine import run_kernel
from tests.pallas_kernels.test_assembling import TARGET

_PTX = {}  # by the lowered program. Mosaic compiles, and so prints, each kernel only once.


def _ptx_of(lowered):
    if (key := lowered.as_text()) not in _PTX:
        with tempfile.TemporaryFile("w+") as printed, mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_PTX="1"):
            stdout = os.dup(1)
            os.dup2(printed.fileno(), 1)
            try:
                lowered.compile({"xla_gpu_autotune_level": 0})
            finally:
                os.dup2(stdout, 1)
                os.close(stdout)
            printed.seek(0)
            _PTX[key] = _with_parameters_in_order(printed.read())
    return _PTX[key]


def _mark(*refs):
    """Mosaic shuffles a kernel's parameters, and drops those that it does not use."""
    for i, ref in enumerate(refs):
        ptx(f"// operand {i} $0", utils.llvm.ptrtoint(ir.IntegerType.get_signless(64), utils.memref_ptr(ref)))


def _with_parameters_in_order(text):
    for i, register in re.findall(r"// operand (\d+) (%\w+)", text):
        text, count = re.subn(rf"(ld\.param\S+\s+{register}, \[)\w+", rf"\g<1>{i}", text)
        assert count == 1
    return text


@contextlib.contextmanager
def emulating(card):
    """Within it, kernels run eagerly. It gives a list, which gets for each the inputs that it read early.

    Mosaic keeps to the first card for which a process compiles.
    """
    target = TARGET.format(card, "ACCELERATED_FEATURES" if card.capability >= (9, 0) else "NONE")
    jax.devices()
    (device,) = topologies.get_topology_desc("", "cuda", target_config=target, topology="1x1x1").devices
    sharding, real_kernel, read_early = jax.sharding.make_single_device_sharding(device), pl.kernel, []

    def launch(body, options, *inputs):
        is_ref, mesh = [isinstance(x, jax.Ref) for x in inputs], options["mesh"]
        arrays = [np.array(x[...]) for x in inputs]

        def named(*refs):
            inline(_mark, refs)
            body(*refs)

        def program(*arrays):
            args = [jax.new_ref(x) if wraps else x for x, wraps in zip(arrays, is_ref, strict=True)]
            results = real_kernel(named, **options)(*args)
            return results, [jax.freeze(x) for x, wraps in zip(args, is_ref, strict=True) if wraps]

        types = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in arrays]
        with mock.patch.object(core, "_smem_tree_size", wraps=core._smem_tree_size) as measured:
            lowered = jax.jit(program).lower(*types)
        shared_bytes = core._smem_tree_size(*measured.call_args_list[0].args)
        outputs = [np.empty(x.shape, x.dtype) for x in options["out_type"]]
        for output in outputs:
            output.view(np.uint8).fill(255)
        sizes = tuple(mesh.grid), 128 * (mesh.num_threads or 1), shared_bytes
        early = run_kernel(_ptx_of(lowered), arrays + outputs, *sizes)
        read_early.append([[*inputs, *outputs][i] for i in sorted(early)])
        for x, array, wraps in zip(inputs, arrays, is_ref, strict=True):
            if wraps:
                x[...] = array
        return outputs

    with (
        mock.patch.object(utils, "_infer_arch", return_value=card.capability),
        core.artificial_shared_memory_limit(card.shared_memory - 1),  # a kernel has a byte of its own
        mock.patch.object(pl, "kernel", lambda body, **options: partial(launch, body, options)),
    ):
        yield read_early
