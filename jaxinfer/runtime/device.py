"""Picking the devices, the dtype and the backend."""

import logging
import os

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxinfer.models.attention import attention_heads
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.formats import FourBitFormat, format_of
from jaxinfer.models.layers import TENSOR_AXIS
from jaxinfer.models.schemes import STORED_DTYPES, BlockFp8
from jaxinfer.options.engine import EngineOptions
from jaxinfer.runtime.compile.cache import CompileCache
from jaxinfer.runtime.kernel_shapes import check_kernel_shapes
from pallas_kernels.backend import Backend
from pallas_kernels.context import CONTEXT_AXIS
from pallas_kernels.four_bit import Coding
from pallas_kernels.hopper import WGMMA_HEAD_SIZES, Hopper
from pallas_kernels.mosaic import HAS_MMA, Card, Mosaic, suits
from pallas_kernels.portable import Portable
from pallas_kernels.self_check import Needs, faults

logger = logging.getLogger("jaxinfer")

_FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_JAX_DEFAULT_FRACTION = 0.75


def open_device(options: EngineOptions) -> jax.Device:
    """JAX's default device. If this starts its GPU backend, it makes the settings that the user has not."""
    # Launching from a thread of XLA's halves the host's time for a step, which bounds 8-bit decoding.
    settings = {"PJRT_GPU_ENABLE_ASYNC_DISPATCH": "1"}
    share, shares_device = options.gpu_memory_utilization, options.enable_sleep_mode
    if shares_device:
        settings["XLA_PYTHON_CLIENT_ALLOCATOR"] = "cuda_async"
    if (shares_device or share > _JAX_DEFAULT_FRACTION) and not any(map(os.getenv, _FRACTION_VARIABLES)):
        settings[_FRACTION_VARIABLES[0]] = str(share)
    settings = {name: value for name, value in settings.items() if name not in os.environ}
    os.environ.update(settings)
    try:
        default = jax.config.jax_default_device  # type: ignore[attr-defined]
        return default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]
    finally:
        for name in settings:
            del os.environ[name]


def open_mesh(options: EngineOptions, config: ModelConfig) -> Mesh:
    tensor, context = options.tensor_parallel_size, options.decode_context_parallel_size
    sizes = config.tensor_parallel_sizes
    if tensor not in sizes:
        more = " For more devices, add a decode_context_parallel_size of any size." * (not config.recurrent)
        raise ValueError(
            f"tensor_parallel_size={tensor} does not divide the model's {sizes[-1]} KV heads. "
            f"Use {_either(sizes)}.{more}"
        )
    default, count = open_device(options), tensor * context
    asked = f"tensor_parallel_size={tensor} with decode_context_parallel_size={context}"
    everyone, local = jax.devices(default.platform), jax.local_devices(backend=default.platform)
    if options.devices is not None:
        devices = [_find_device(device, everyone) for device in options.devices]
        if len(devices) != count or len(set(devices)) != count or len({d.device_kind for d in devices}) > 1:
            raise ValueError(
                f"{asked} takes {count} different devices of one kind, not {devices}. Change either."
            )
    elif count > len(everyone):
        possible = _either([size for size in sizes if size <= len(everyone)])
        hint = " To split a CPU, set JAX_NUM_CPU_DEVICES." if default.platform == "cpu" else ""
        raise ValueError(
            f"{asked} takes {count} devices, and JAX has {len(everyone)}. Use a tensor_parallel_size of "
            f"{possible}, and keep the product of the two sizes at or under {len(everyone)}.{hint}"
        )
    else:
        devices = [default] if count == 1 else (local if count <= len(local) else everyone)[:count]
    hosts = {device.process_index for device in devices}
    if hosts != {jax.process_index()} and len(hosts) < jax.process_count():
        raise ValueError(
            f"The devices of {asked} are on {len(hosts)} of {jax.process_count()} processes. "
            "Pass devices= of this process alone, or some of every process."
        )
    return Mesh(np.array(devices).reshape(context, tensor), (CONTEXT_AXIS, TENSOR_AXIS))


def _either(sizes: list[int]) -> str:
    return " or ".join(filter(None, [", ".join(map(str, sizes[:-1])), str(sizes[-1])]))


def _find_device(device: object, everyone: list[jax.Device]) -> jax.Device:
    if isinstance(device, jax.Device):
        return device
    if type(device) is not int or not 0 <= device < len(everyone):
        raise ValueError(
            f"devices has {device!r}. Give JAX devices, or indices from 0 to {len(everyone) - 1}."
        )
    return everyone[device]


def choose_dtype(options: EngineOptions, stored_dtype: str | None, device: jax.Device) -> np.dtype:
    if options.dtype != "auto":
        return jnp.dtype(options.dtype)
    if stored_dtype == "float16":
        logger.warning("This float16 checkpoint is rounded to bfloat16. dtype='float32' keeps every bit.")
    keeps_float32 = device.platform == "cpu" and stored_dtype not in ("bfloat16", "float16")
    return jnp.dtype("float32" if keeps_float32 else "bfloat16")


def choose_backend(
    options: EngineOptions, config: ModelConfig, dtype: np.dtype, device: jax.Device
) -> Backend:
    name, portable = options.backend, Portable(on_cpu=device.platform == "cpu")
    if name == "portable" or (name == "auto" and device.platform != "gpu"):
        return portable
    if name == "auto" and not suits(device):
        return _slowly(portable, "The fast kernels need an NVIDIA GPU since the A100.")
    is_hopper = getattr(device, "compute_capability", None) == "9.0"
    if name != "auto" and not (dtype == jnp.bfloat16 and (is_hopper if name == "hopper" else suits(device))):
        cards = "an H100 or H200" if name == "hopper" else "an NVIDIA GPU since the A100"
        raise ValueError(
            f"backend={name!r} needs {cards} and bfloat16, not {device.device_kind} and {dtype}. "
            "Use backend='auto'."
        )
    if dtype != jnp.bfloat16:
        return _slowly(portable, f"The fast kernels do not take {dtype}. Use dtype='bfloat16'.")
    if is_hopper and name != "mosaic":
        check_kernel_shapes(config)
        for size in {state.dim for state in config.kv_states}.difference(WGMMA_HEAD_SIZES):
            _need_mma(f"A head_dim of {size}")
        if config.fp8_kv:
            _need_mma("kv_cache_dtype='fp8'")
        if _has_four_bit_weights(config):
            _need_mma("A model with 4-bit weights")
        return Hopper(device.core_count)
    try:
        check_kernel_shapes(config)
        _need_mma("The mosaic backend")
    except ValueError as error:
        if name == "mosaic":
            raise
        return _slowly(portable, str(error))
    return Mosaic(Card.of(device))


def _has_four_bit_weights(config: ModelConfig) -> bool:
    return any(scheme.dtype not in STORED_DTYPES for scheme in config.schemes().values())


def _need_mma(feature: str) -> None:
    if not HAS_MMA:
        raise ValueError(
            f"{feature} needs JAX 0.11.2, not {jax.__version__}. "
            "Install 'jaxinfer[cuda]' under Python 3.12 or later."
        )


def _slowly(portable: Portable, reason: str) -> Portable:
    logger.warning(
        "This GPU runs the portable backend, which on an H100 is 10 to 16 times slower than our kernels. "
        + reason
    )
    return portable


def _weight_kinds(config: ModelConfig) -> tuple[list[str], list[Coding]]:
    """The 8-bit types, and the 4-bit codings."""
    types = {STORED_DTYPES[x.dtype] for x in config.schemes().values() if x.dtype in STORED_DTYPES}
    formats = dict.fromkeys(
        format_of(getattr(layer, group), depth, jnp.dtype("bfloat16"))
        for layer in config.layers
        for group, depth in config.depths_of(layer).items()
    )
    formats[format_of(config.head_scheme, config.hidden_size, jnp.dtype("bfloat16"))] = None
    return sorted(types), [form.coding for form in formats if isinstance(form, FourBitFormat)]


def check_card(
    backend: Backend, config: ModelConfig, page_size: int, mesh: Mesh, adapters: bool = False
) -> None:
    """Tries kernels that we have not run on such a card. A pass is kept with the compiled programs."""
    if not backend.checks_card:
        return
    in_blocks = any(isinstance(scheme, BlockFp8) for scheme in config.schemes().values())
    heads = [attention_heads(config, state) for state in dict.fromkeys(config.kv_states)]
    types, codings = _weight_kinds(config)
    needs = Needs(
        heads, page_size, types, bool(config.experts), bool(config.recurrent), codings, in_blocks, adapters
    )
    cache, description, device = CompileCache(mesh), f"{backend} passed with {needs}", mesh.local_devices[0]
    if cache.remembers(description):
        return
    logger.info(f"Checking the {backend.name} kernels on this {device.device_kind}")
    try:
        with jax.default_device(device):
            fault = next(faults(backend, device.platform, needs), None)
    except Exception as error:  # lowering, assembling and running each have errors of their own
        fault = f"they do not run ({error})"
    if fault:
        raise ValueError(
            f"The {backend.name} kernels failed their check on this {device.device_kind}: {fault}. "
            "Use backend='portable'."
        )
    cache.remember(description)
