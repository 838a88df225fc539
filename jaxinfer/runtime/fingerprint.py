"""The short hash of all that may change a result."""

import dataclasses
import hashlib
import importlib.metadata
import json
from typing import Any

import jax

from jaxinfer.models.config import LayerConfig, ModelConfig
from jaxinfer.models.rope import RopeConfig
from jaxinfer.models.schemes import Scheme
from jaxinfer.runtime.compile import environment

NUMERICS_VERSION = 8  # raise it with any change to a rounding, a summation order, the noise or a text
# Released fingerprints have these fields even at their defaults.
_ALWAYS_SHOWN: dict[type, tuple[str, ...]] = {
    LayerConfig: ("window", "qkv", "o", "gate_up", "down"),
    RopeConfig: ("kind", "theta", "factor", "low_freq_factor", "high_freq_factor", "original_length"),
    Scheme: ("dtype", "per_channel", "static", "symmetric"),
}


def fingerprint_parts(
    *,
    weights: str,
    config: ModelConfig,
    tokenizer: str | None,
    generation: dict[str, Any],
    dtype: str,
    backend: str,
    device: jax.Device,
    logprobs_mode: str,
) -> dict[str, Any]:
    text_versions = {name: importlib.metadata.version(name) for name in ("tokenizers", "transformers")}
    return {
        "weights": weights,
        "config": config_part(config),
        "tokenizer": tokenizer,
        "generation": generation,
        "dtype": dtype,
        "backend": backend,
        "device": environment.device_kind(device),
        "logprobs_mode": logprobs_mode,
        "versions": environment.compiler_versions(device) | (text_versions if tokenizer else {}),
        "xla_flags": environment.xla_flags(device),
        "numerics": NUMERICS_VERSION,
    }


def config_part(config: ModelConfig) -> dict[str, Any]:
    """Leaves out the features that a model does not use, so that adding one changes no old fingerprint."""
    part = _described(config)
    if set(config.layers) == {LayerConfig()}:
        del part["layers"]
    return part


def _described(value: Any) -> Any:
    """Like `dataclasses.asdict`, less the fields that are at their defaults."""
    if isinstance(value, tuple):
        return tuple(map(_described, value))
    if not dataclasses.is_dataclass(value):
        return value
    always = _ALWAYS_SHOWN.get(type(value), ())
    return {
        field.name: _described(getattr(value, field.name))
        for field in dataclasses.fields(value)
        if field.name in always or getattr(value, field.name) != field.default
    }


def fingerprint_of(parts: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
