"""How much of a device's memory is ours, and giving it back."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import jax
import psutil
from jax.sharding import Mesh

from jaxinfer.runtime.hosts import least_of_all


def usable_bytes(mesh: Mesh, memory_share: float) -> int:
    """What the tightest device has."""
    local = mesh.local_devices
    least = min(_usable_bytes(device, memory_share, len(local)) for device in local)
    return least_of_all(least) if mesh.is_multi_process else least


def _usable_bytes(device: jax.Device, memory_share: float, local_devices: int) -> int:
    if device.platform == "cpu":
        return psutil.virtual_memory().available // local_devices
    stats = device.memory_stats() or {}
    total = _cuda_memory(device) if _is_cuda(device) else stats["bytes_limit"]
    limit = stats.get("bytes_limit") or total  # some allocators have none
    return min(int(total * memory_share), limit - stats.get("bytes_in_use", 0))


def _cuda_memory(device: jax.Device) -> int:
    """JAX reports only its own limit, not the card's size."""
    size = ctypes.c_size_t()
    ctypes.CDLL("libcuda.so.1").cuDeviceTotalMem_v2(ctypes.byref(size), device.local_hardware_id)
    return size.value


def return_free_memory(mesh: Mesh) -> None:
    """Hands the driver what JAX's cuda_async allocator holds unused. JAX's default one returns nothing."""
    for device in filter(_is_cuda, mesh.local_devices):
        cuda, pool, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
        # Memory is freed in the order of a stream, so the device must first catch up.
        cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device.local_hardware_id)
        cuda.cuCtxPushCurrent_v2(context)
        cuda.cuCtxSynchronize()
        cuda.cuDeviceGetDefaultMemPool(ctypes.byref(pool), device.local_hardware_id)
        cuda.cuMemPoolTrimTo(pool, ctypes.c_size_t(0))
        cuda.cuCtxPopCurrent_v2(ctypes.byref(context))
        cuda.cuDevicePrimaryCtxRelease_v2(device.local_hardware_id)


def _is_cuda(device: jax.Device) -> bool:
    return "cuda" in device.client.platform_version


@contextmanager
def refusing_when_full(what: str) -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise ValueError(
            f"{what} does not fit in the device's free memory. Free some, or lower gpu_memory_utilization."
        ) from None
