"""The facts about this machine and its software that can change a result's bits."""

import importlib.metadata
import os
import platform
import shlex
from functools import cache

import jax
from numpy._core._multiarray_umath import __cpu_features__

from pallas_kernels.options import compiler_options

_ARITHMETIC_FEATURES = (
    "AVX",
    "AVX2",
    "FMA3",
    "AVX512F",
    "AVX512BF16",
    "AVX512FP16",
    "ASIMD",
    "ASIMDHP",
    "SVE",
)
_CUDA_PACKAGES = ("jax-cuda", "nvidia-cuda-nvcc", "nvidia-cublas", "nvidia-nvjitlink")
_HARMLESS_FLAGS = (
    "xla_dump_",
    "xla_force_host_platform_device_count",
    "xla_gpu_force_compilation_parallelism",
)


def cpu_features() -> list[str]:
    return sorted(name for name, present in __cpu_features__.items() if present)


def device_kind(device: jax.Device) -> str:
    if device.platform != "cpu":
        return device.device_kind
    return " ".join([platform.machine(), *(name for name in cpu_features() if name in _ARITHMETIC_FEATURES)])


@cache
def compiler_versions(device: jax.Device) -> dict[str, str]:
    versions = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib")}
    if device.platform != "cpu":
        versions["platform"] = device.client.platform_version
        installed = {
            str(package.name).replace("_", "-"): package for package in importlib.metadata.distributions()
        }
        versions |= {
            name: installed[name].version for name in sorted(installed) if name.startswith(_CUDA_PACKAGES)
        }
    return versions


def xla_flags(device: jax.Device) -> list[str]:
    """The user's flags, less those that we override or that cannot change arithmetic."""
    ignored = (
        *_HARMLESS_FLAGS,
        *compiler_options(device.platform),
        *["xla_gpu_"] * (device.platform == "cpu"),
    )
    flags = shlex.split(os.environ.get("XLA_FLAGS", ""))
    return sorted(flag for flag in flags if not flag.lstrip("-").startswith(ignored))
