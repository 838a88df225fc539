"""The short hash of all that may change a result."""

import dataclasses
import hashlib
import importlib.metadata
import json
from typing import Any

import jax

from jaxinfer.models.config import ModelConfig
from jaxinfer.runtime import environment

NUMERICS_VERSION = 1  # raise it with any change to a rounding, a summation order or the noise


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
        "config": dataclasses.asdict(config),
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


def fingerprint_of(parts: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
