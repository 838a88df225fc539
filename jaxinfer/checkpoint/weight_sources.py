"""What `update_weights` takes, with its names, shapes and types checked."""

import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxinfer.checkpoint import open_checkpoint
from jaxinfer.checkpoint.expert_tensors import companions
from jaxinfer.checkpoint.quantized_tensors import MARKS
from jaxinfer.checkpoint.stored_tensor import StoredTensor
from jaxinfer.checkpoint.tensors import select_tensors, under_llama_names
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.schemes import FLOAT_DTYPES, INPUT_RANGE
from jaxinfer.options.engine import EngineOptions
from jaxinfer.options.values import refusal

_SOURCES = "a checkpoint or a mapping from names to arrays, or an iterable of (name, array) pairs"


def is_streamed(source: Any) -> bool:
    return isinstance(source, Iterable) and not isinstance(source, str | bytes | Mapping)


def checked_tensors(
    source: Any, config: ModelConfig, partial: bool, options: EngineOptions
) -> Mapping[str, Any]:
    """Those of a checkpoint or a mapping."""
    if isinstance(source, str | os.PathLike):
        return _from_checkpoint(source, config, options)
    if not isinstance(source, Mapping):
        raise refusal("The source of weights", _SOURCES, source)
    return _from_mapping(source, config, partial, "the mapping given to update_weights")


def checked_one_by_one(pairs: Iterable[Any], config: ModelConfig) -> Iterator[Mapping[str, Any]]:
    """A mapping for each pair, but experts that come apart wait on the host for the rest of their stack.

    Layers share the few numbers that scale their inputs, so those come last.
    """
    ranges, where = {}, "the iterable given to update_weights"
    waiting: dict[str, dict[str, np.ndarray]] = {}
    for pair in pairs:
        _check_pair(pair)
        stack, size = companions(config, pair[0])
        if pair[0].endswith(INPUT_RANGE):
            ranges[pair[0]] = np.array(_as_array(*pair))
        elif size == 1:
            yield _from_mapping({pair[0]: pair[1]}, config, True, where)
        elif pair[0] in waiting.get(stack, ()):
            raise ValueError(f"{pair[0]} came twice in {where}. Give it once.")
        else:
            waiting.setdefault(stack, {})[pair[0]] = np.array(_as_array(*pair))
            if len(waiting[stack]) == size:
                yield _from_mapping(waiting.pop(stack), config, True, where)
        del pair  # before the next is made
    for rest in (*waiting.values(), ranges):
        yield _from_mapping(rest, config, True, where)


def on_host(source: Any) -> dict[str, np.ndarray]:
    """A mapping's or an iterable's arrays, in a form that another process can take."""
    if not isinstance(source, Mapping) and not is_streamed(source):
        raise refusal("The source of weights", _SOURCES, source)
    pairs = _flatten(source) if isinstance(source, Mapping) else map(_check_pair, source)
    arrays: dict[str, np.ndarray] = {}
    for name, value in pairs:
        array = np.array(_as_array(name, value))
        if name in arrays and not np.array_equal(arrays[name], array):
            raise ValueError(f"{name} came twice with different values. Give it once.")
        arrays[name] = array
    return arrays


def _check_pair(pair: Any) -> Any:
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
        raise refusal("The source of weights", _SOURCES, pair)
    return pair


def _from_mapping(
    source: Mapping[Any, Any], config: ModelConfig, partial: bool, where: str
) -> Mapping[str, Any]:
    given, schemes = {name: _as_array(name, value) for name, value in _flatten(source)}, config.schemes()
    if not schemes:
        # In a model without scales, an 8-bit float is a number like any other.
        given = {name: x.astype(jnp.bfloat16) if _is_short_float(x) else x for name, x in given.items()}
    stored = {
        name: StoredTensor(x.shape, x.dtype.name, functools.partial(given.__getitem__, name))
        for name, x in given.items()
    }
    if not any(name.endswith(MARKS) for name in given) and any(
        x.dtype in FLOAT_DTYPES
        and {module := name.removesuffix(".weight"), f"model.{module}"} & schemes.keys()
        for name, x in under_llama_names(config, stored, partial).items()
    ):
        config = _before_quantizing(config, where)
    return select_tensors(config, stored, where, partial)


def _before_quantizing(config: ModelConfig, source: object) -> ModelConfig:
    """The config of the float weights that the loader can quantise into a model of `config`."""
    for module, scheme in config.schemes().items():
        if scheme.calibrated:
            raise ValueError(
                f"{source} has no scales, but {module} has {scheme.calibrated}, which cannot be made on "
                "loading. Give weights that are quantised in the same way, or start a new LLM."
            )
    return config.unquantized()


def _from_checkpoint(
    source: str | os.PathLike, config: ModelConfig, options: EngineOptions
) -> Mapping[str, Any]:
    checkpoint = open_checkpoint(source, None, options.download_dir, options.hf_overrides)
    config = replace(config, fp8_kv=False)  # which is an option, and no part of a checkpoint
    ours, theirs = asdict(config.unquantized()), asdict(checkpoint.config.unquantized())
    if differing := [name for name, value in theirs.items() if value != ours[name]]:
        raise ValueError(
            f"{source} is another model: its config differs in {', '.join(differing)}. Start a new LLM."
        )
    if checkpoint.config != config:
        checkpoint = checkpoint.expanded()
    if not checkpoint.config.schemes():
        _before_quantizing(config, source)
    elif checkpoint.config != config:
        raise ValueError(f"{source} is not quantised in the way that this LLM is. Start a new LLM.")
    return checkpoint.tensors()


def _flatten(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A nested mapping, such as a Flax state, is named by its paths."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _is_short_float(array: np.ndarray | jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize == 1


def _as_array(name: str, value: Any) -> np.ndarray | jax.Array:
    if isinstance(value, nnx.Variable):
        value = value.get_value()
    elif hasattr(value, "detach"):  # PyTorch's
        value = jnp.from_dlpack(value.detach().contiguous())
    if isinstance(value, jax.core.Tracer) or not isinstance(value, np.ndarray | jax.Array):
        raise ValueError(f"{name} is a {type(value).__name__}. Give a concrete NumPy, JAX or PyTorch array.")
    if np.ma.isMaskedArray(value):  # to the loader, a mask marks the experts that a stack lacks
        value = np.asarray(value)
    if not value.dtype.isnative:
        raise ValueError(f"{name} is {value.dtype}. Give arrays in native byte order.")
    if isinstance(value, jax.Array) and value.is_deleted():
        raise ValueError(f"{name} was deleted, probably by donation. Give the array that replaced it.")
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        raise ValueError(f"{name} has shards on other hosts. Gather it to this one first.")
    return value
