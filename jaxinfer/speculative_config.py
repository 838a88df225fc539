"""The `speculative_config` option: vLLM's keys, checked without opening any checkpoint."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from jaxinfer._values import as_bool, as_int, as_text, plain, refusal, suggestion

METHODS = ("eagle", "eagle3", "draft_model", "ngram")
MAX_DRAFTS = 16
MAX_LOOKUP = 32
_DEFAULT_LOOKUP = 5

# vLLM's keys that say only how drafts are made, which cannot change a result.
_NO_OPS = (
    "disable_padded_drafter_batch",
    "draft_sample_method",
    "draft_tensor_parallel_size",
    "enforce_eager",
    "max_model_len",
)
# vLLM's keys that we lack, each with the values besides None that ask for nothing.
_ONLY_NEUTRAL: dict[str, tuple[object, ...]] = {
    "acceptance_method": ("rejection_sampler",),
    "code_revision": (),
    "disable_by_batch_size": (),
    "disable_logprobs": (False,),
    "parallel_drafting": (False,),
    "rejection_sample_method": ("standard",),
    "speculative_token_tree": (),
}


@dataclass(frozen=True)
class SpeculativeConfig:
    """`open_drafter` settles a `method` or `num_speculative_tokens` of None from the checkpoint."""

    method: str | None = None
    model: str | None = None
    num_speculative_tokens: int | None = None
    revision: str | None = None
    quantization: str | None = None
    prompt_lookup_min: int = _DEFAULT_LOOKUP
    prompt_lookup_max: int = _DEFAULT_LOOKUP
    adaptive: bool = True

    @classmethod
    def parse(cls, mapping: Mapping[str, Any]) -> "SpeculativeConfig":
        if not isinstance(mapping, Mapping):
            example = '{"method": "ngram", "num_speculative_tokens": 3}'
            raise refusal("speculative_config", f"a dict, or in a command JSON, such as {example}", mapping)
        keys = [field.name for field in fields(cls)]
        for key, value in mapping.items():
            if key not in keys:
                _check_harmless(key, value, keys)
        given: dict[str, Any] = {
            key: _read(key, mapping[key]) for key in keys if mapping.get(key) is not None
        }
        # vLLM's older way to ask for ngram.
        if given.get("model") in ("ngram", "[ngram]") and given.get("method", "ngram") == "ngram":
            given["method"] = "ngram"
            del given["model"]
        if given.get("method") == "ngram":
            given |= _ngram_lookup(given)
            return cls(**given)
        if "model" not in given:
            raise ValueError("speculative_config needs a model: name the drafter, or set method to 'ngram'.")
        for key in ("prompt_lookup_min", "prompt_lookup_max"):
            if given.pop(key, 0):
                raise ValueError(f"speculative_config's {key} is only for method 'ngram'. Remove it.")
        return cls(**given)


def as_draft_count(name: str, value: Any) -> int:
    count = as_int(name, value)
    if not 1 <= count <= MAX_DRAFTS:
        raise refusal(name, f"from 1 to {MAX_DRAFTS}", value)
    return count


def _read(key: str, value: Any) -> Any:
    name = f"speculative_config's {key}"
    if key == "adaptive":
        return as_bool(name, value)
    if key == "num_speculative_tokens":
        return as_draft_count(name, value)
    if key.startswith("prompt_lookup"):
        return as_int(name, value)
    text = as_text(name, os.fspath(value) if isinstance(value, os.PathLike) else value)
    if key == "method" and text not in METHODS:
        raise refusal(name, "one of " + ", ".join(METHODS), value)
    return text


def _ngram_lookup(given: Mapping[str, Any]) -> dict[str, int]:
    for key in ("model", "revision", "quantization"):
        if key in given:
            raise ValueError(f"Method 'ngram' loads no checkpoint. Remove speculative_config's {key}.")
    if "num_speculative_tokens" not in given:
        raise ValueError("speculative_config needs num_speculative_tokens. Try 3.")
    for key in ("prompt_lookup_min", "prompt_lookup_max"):
        if not 1 <= given.get(key, 1) <= MAX_LOOKUP:
            raise refusal(f"speculative_config's {key}", f"from 1 to {MAX_LOOKUP}", given[key])
    shortest = given.get("prompt_lookup_min", given.get("prompt_lookup_max", _DEFAULT_LOOKUP))
    longest = given.get("prompt_lookup_max", shortest)
    if shortest > longest:
        raise refusal(
            "speculative_config's prompt_lookup_min", f"at most prompt_lookup_max ({longest})", shortest
        )
    return {"prompt_lookup_min": shortest, "prompt_lookup_max": longest}


def _check_harmless(key: Any, value: Any, own_keys: list[str]) -> None:
    if key in _NO_OPS:
        return
    if key not in _ONLY_NEUTRAL:
        raise ValueError(f"Unknown key {key!r} in speculative_config. {suggestion(key, own_keys, 'keys')}")
    if value is not None and plain(value) not in _ONLY_NEUTRAL[key]:
        raise ValueError(f"jaxinfer does not support {key}={value!r} in speculative_config. Remove it.")
