"""The XLA options under which the ops keep their bits. Pass them to every program that calls one."""

from typing import Any

import jax


def compiler_options(platform: str, early_start: bool = False) -> dict[str, Any]:
    """With `early_start`, a Hopper kernel starts while the one before it ends. That rules out a CUDA graph,
    so it pays only if the kernels take longer to run than the host does to launch them.
    On a CPU, each of XLA's ops then starts at once on one thread, and does not wait for others to wake."""
    options: dict[str, Any] = {
        "xla_allow_excess_precision": False,
        # XLA's defaults, which the host program's JAX settings could otherwise change.
        "xla_backend_optimization_level": 3,
        "xla_llvm_disable_expensive_passes": False,
        "optimization_level": 0,
    }
    if jax.__version_info__ < (0, 11):
        options["exec_time_optimization_effort"] = 0.0
    if platform == "cpu":
        if early_start:
            options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
        return options | {
            "xla_cpu_enable_fast_math": False,
            "xla_cpu_enable_fast_min_max": False,
            "xla_cpu_enable_platform_dependent_math": False,
        }
    if early_start and jax.__version_info__ >= (0, 11):  # before that, Mosaic never launches early
        options["xla_gpu_enable_command_buffer"] = "FUSION"
    return options | {
        "xla_gpu_autotune_level": 0,
        "xla_gpu_enable_triton_gemm": False,
        "xla_gpu_enable_fast_min_max": False,
        # It would point a kernel that works in place at a slice of another buffer, and lose the rest.
        "xla_gpu_enable_dynamic_slice_fusion": False,
        # A full KV pool looks like a shortage of memory, which XLA would answer by planning each layer anew.
        "xla_disable_hlo_passes": "rematerialization",
        "xla_gpu_enable_pdl": False,  # XLA's own kernels still wait their turn
    }
