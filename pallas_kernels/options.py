"""The XLA options under which the ops keep their bits. Pass them to every program that calls one."""

from typing import Any


def compiler_options(platform: str) -> dict[str, Any]:
    options: dict[str, Any] = {"xla_allow_excess_precision": False}
    if platform == "cpu":
        return options | {"xla_cpu_enable_fast_math": False, "xla_cpu_enable_fast_min_max": False}
    return options | {
        "xla_gpu_autotune_level": 0,
        "xla_gpu_enable_triton_gemm": False,
        "xla_gpu_enable_fast_min_max": False,
    }
