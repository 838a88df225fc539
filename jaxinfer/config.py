"""The options of `LLM` and of the commands: their defaults, their checks, and vLLM's that we do not have."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from jaxinfer._values import as_bool, as_float, as_int, is_collection, plain, refusal, suggestion
from jaxinfer.speculative_config import SpeculativeConfig


def _option(kind: type, default: Any, description: str, **rules: Any) -> Any:
    return field(default=default, metadata={"kind": kind, "help": description, **rules})


@dataclass(frozen=True)
class EngineOptions:
    """A default of None is settled later, from the model or the device."""

    tokenizer: str | None = _option(str, None, "a hub name or folder, if not the model's")
    revision: str | None = _option(str, None, "the model's branch, tag or commit on the hub")
    tokenizer_revision: str | None = _option(str, None, "the same, for the tokenizer")
    skip_tokenizer_init: bool = _option(bool, False, "load no tokenizer: token ids in, token ids out")
    dtype: str = _option(
        str, "auto", "of weights, activations and KV", choices=("auto", "bfloat16", "float32")
    )
    quantization: str | None = _option(
        str, None, "quantise to W8A8 on loading", choices=("int8", "fp8", "compressed-tensors")
    )
    backend: str = _option(str, "auto", "which kernels run", choices=("auto", "hopper", "portable"))
    load_format: str = _option(
        str, "auto", "dummy makes seeded random weights", choices=("auto", "safetensors", "dummy")
    )
    generation_config: str = _option(
        str, "auto", "sampling defaults: the checkpoint's, or vLLM's neutral ones", choices=("auto", "vllm")
    )
    seed: int = _option(int, 0, "from which requests without a seed get theirs", low=0)
    max_model_len: int | None = _option(int, None, "the limit on prompt plus output", low=2, unlimited=True)
    max_num_seqs: int | None = _option(int, None, "requests that run at once", low=1, high=4096)
    max_num_batched_tokens: int | None = _option(int, None, "tokens in one step", low=1)
    block_size: int | None = _option(int, None, "tokens in a KV page", choices=(8, 16, 32, 64, 128))
    num_gpu_blocks_override: int | None = _option(int, None, "pages in the KV pool, on any device", low=1)
    gpu_memory_utilization: float = _option(float, 0.92, "this engine's share of the GPU's memory")
    enable_prefix_caching: bool = _option(bool, True, "reuse the KV of prefixes seen before")
    disable_cascade_attn: bool = _option(bool, False, "read a shared prefix again for each request")
    max_logprobs: int = _option(int, 20, "the most logprobs a request may ask for", low=0, unlimited=True)
    logprobs_mode: str = _option(
        str,
        "raw_logprobs",
        "what logprobs hold",
        choices=("raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"),
    )
    speculative_config: SpeculativeConfig | None = _option(dict, None, "how to draft tokens")  # noqa: RUF009
    tensor_parallel_size: int = _option(int, 1, "devices that split each weight", low=1)
    decode_context_parallel_size: int = _option(int, 1, "devices that split each request's KV", low=1)
    devices: tuple[Any, ...] | None = _option(list, None, "which devices, as indices into jax.devices()")

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "EngineOptions":
        rules = {option.name: option.metadata for option in fields(cls)}
        for name in given.keys() - rules.keys():
            check_harmless(name, given[name], list(rules))
        known = {name: value for name, value in given.items() if name in rules and value is not None}
        return cls(**{name: _read(name, value, rules[name]) for name, value in known.items()})


def _read(name: str, value: Any, rules: Mapping[str, Any]) -> Any:
    if name == "speculative_config":
        return SpeculativeConfig.parse(value)
    if name == "devices":
        if not is_collection(value):
            raise refusal(name, "a list of JAX devices or of their indices, such as [0,1]", value)
        return tuple(map(plain, value))
    if name == "dtype":
        # NumPy's, JAX's and PyTorch's dtype objects all print their name.
        value = getattr(value, "__name__", str(value)).removeprefix("torch.")
        value = {"float": "float32"}.get(value, value)
    if name in NO_OPS:  # it changes no result, so it takes any value, as vLLM's other such options do
        value = str(value).lower() in ("true", "1", "yes", "on")
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if rules["kind"] is not str:
        value = {bool: as_bool, int: as_int, float: as_float}[rules["kind"]](name, value)
    elif not isinstance(value, str):
        raise refusal(name, "a string", value)
    if value not in rules.get("choices", (value,)):
        raise refusal(name, "one of " + ", ".join(map(str, rules["choices"])), value)
    if "low" in rules and value < rules["low"] and not (value == -1 and "unlimited" in rules):
        raise refusal(
            name, f"at least {rules['low']}" + ", or -1 for no limit" * ("unlimited" in rules), value
        )
    if value > rules.get("high", value):
        raise refusal(name, f"at most {rules['high']}", value)
    if rules["kind"] is float and not 0 < value <= 1:
        raise refusal(name, "in (0, 1]", value)
    return value


# vLLM's options that cannot change a result, whatever their value.
NO_OPS = (
    "async_scheduling",
    "compilation_config",
    "cpu_offload_gb",
    "disable_async_output_proc",
    "disable_cascade_attn",
    "disable_custom_all_reduce",
    "disable_log_stats",
    "distributed_executor_backend",
    "enable_chunked_prefill",
    "enable_sleep_mode",
    "enforce_eager",
    "max_seq_len_to_capture",
    "priority",
    "swap_space",
    "trust_remote_code",
    "use_tqdm_on_load",
)

# vLLM's options that we lack, each with the values besides None that ask for nothing.
ONLY_NEUTRAL: dict[str, tuple[object, ...]] = {
    "chat_template_content_format": ("auto", "string"),
    "data_parallel_size": (1,),
    "device": ("auto",),
    "download_dir": (),
    "enable_lora": (False,),
    "hf_overrides": ({},),
    "hf_token": (),
    "kv_cache_dtype": ("auto",),
    "kv_transfer_config": (),
    "lora_request": (),
    "mm_processor_kwargs": ({},),
    "override_generation_config": ({},),
    "pipeline_parallel_size": (1,),
    "runner": ("auto", "generate"),
    "task": ("auto", "generate"),
    "tokenization_kwargs": ({},),
    "tokenizer_mode": ("auto", "hf"),
}


def check_harmless(name: str, value: Any, own_options: list[str]) -> None:
    """Let one of vLLM's options pass if ignoring it changes nothing, and refuse any other by name."""
    if name in NO_OPS:
        return
    if name not in ONLY_NEUTRAL:
        raise ValueError(f"Unknown option {name!r}. {suggestion(name, own_options, 'options')}")
    if value is not None and plain(value) not in ONLY_NEUTRAL[name]:
        shown = "..." if name == "hf_token" else repr(value)  # a secret
        raise ValueError(f"jaxinfer does not support {name}={shown}. Leave {name} unset.")
