"""The short hash of all that may change a result."""

import dataclasses
import hashlib
import importlib.metadata
import json
from typing import Any

import jax

from jaxinfer.models.config import LayerConfig, ModelConfig
from jaxinfer.models.families import MULTIPLIERS
from jaxinfer.runtime.compile import environment

NUMERICS_VERSION = 5  # raise it with any change to a rounding, a summation order, the noise or a text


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
    part = dataclasses.asdict(config)
    _drop_defaults(part, config, ("head_scheme", "qkv_bias", "o_bias", "mlp_bias", "qk_norm", *MULTIPLIERS))
    _drop_defaults(part["rope"], config.rope, ("beta_fast", "beta_slow", "truncate", "attention_factor"))
    if set(config.layers) == {LayerConfig()}:
        del part["layers"]
    return part


def _drop_defaults(part: dict[str, Any], settings: Any, optional: tuple[str, ...]) -> None:
    for field in dataclasses.fields(settings):
        if field.name in optional and part[field.name] == field.default:
            del part[field.name]


def fingerprint_of(parts: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
