"""What `update_weights` takes, checked in full before any weight is replaced."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxinfer._values import refusal
from jaxinfer.checkpoint import check_shapes, check_tied_head, open_checkpoint
from jaxinfer.models.config import ModelConfig

_MAPPING = "the mapping given to update_weights"


def checked_tensors(source: Any, config: ModelConfig) -> Mapping[str, Any]:
    if isinstance(source, str | os.PathLike):
        return _from_checkpoint(source, config)
    if not isinstance(source, Mapping):
        raise refusal("The source of weights", "a checkpoint or a mapping from names to arrays", source)
    given = {name: _as_array(name, value) for name, value in _flatten(source)}
    names = check_shapes(config, {name: array.shape for name, array in given.items()}, _MAPPING)
    check_tied_head(config, given, _MAPPING)
    return {name: given[found] for name, found in names.items()}


def _from_checkpoint(source: str | os.PathLike, config: ModelConfig) -> Mapping[str, Any]:
    checkpoint = open_checkpoint(source)
    ours = asdict(config)
    if differing := [name for name, value in asdict(checkpoint.config).items() if value != ours[name]]:
        raise ValueError(
            f"{source} is another model: its config differs in {', '.join(differing)}. Start a new LLM."
        )
    tensors = checkpoint.tensors()
    if checkpoint.converted:  # its checksums are verified only on reading
        for name in tensors:
            tensors[name]
    return tensors


def _flatten(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A nested mapping, such as a Flax state, is named by its paths."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _as_array(name: str, value: Any) -> np.ndarray | jax.Array:
    if isinstance(value, nnx.Variable):
        value = value.get_value()
    elif hasattr(value, "detach"):  # PyTorch's
        value = jnp.from_dlpack(value.detach().contiguous())
    if isinstance(value, jax.core.Tracer) or not isinstance(value, np.ndarray | jax.Array):
        raise ValueError(f"{name} is a {type(value).__name__}. Give a concrete NumPy, JAX or PyTorch array.")
    if not (jnp.issubdtype(value.dtype, jnp.floating) and value.dtype.isnative and value.dtype.itemsize <= 8):
        raise ValueError(f"{name} is {value.dtype}. Give floats of at most 64 bits, in native byte order.")
    if isinstance(value, jax.Array) and value.is_deleted():
        raise ValueError(f"{name} was deleted, probably by donation. Give the array that replaced it.")
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        raise ValueError(f"{name} has shards on other hosts. Gather it to this one first.")
    return value
