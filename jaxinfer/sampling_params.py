"""How a request is sampled and when it ends, with vLLM's names, defaults and ranges."""

import copy
import math
from collections.abc import Callable, Mapping, Set
from dataclasses import MISSING, dataclass, field
from enum import Enum
from typing import Any, Self

from jaxinfer._values import (
    as_bool,
    as_float,
    as_int,
    as_text,
    as_token_ids,
    is_collection,
    plain,
    refusal,
    suggestion,
)

MAX_N = 16384
MAX_STOP_STRINGS = 256
MAX_STOP_TOKEN_IDS = 128
MAX_BAD_WORDS = 128
MAX_LOGIT_BIAS = 1024

_MIN_TEMPERATURE = 0.01
# The sampler works in 32 bits, and devices flush subnormal floats to zero.
_FLOAT32_MIN = 2.0**-126
_FLOAT32_MAX = (2 - 2.0**-23) * 2.0**127
_INT32_MAX = 2**31 - 1


class RequestOutputKind(Enum):
    """What `AsyncLLM` yields. `LLM` returns final outputs whatever the kind."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass(init=False)
class SamplingParams:
    """Takes its fields as keywords. None means the default, except for `max_tokens`.

    Fields may be changed later: they are checked again, and copied, when a request is submitted.
    """

    n: int = 1
    seed: int | None = None  # sample i uses seed + i
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 and -1 mean off
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    max_tokens: int | None = 16  # None means all the room that max_model_len leaves
    min_tokens: int = 0
    stop: list[str] = field(default_factory=list)
    stop_token_ids: list[int] = field(default_factory=list)
    bad_words: list[str] = field(default_factory=list)
    logprobs: int | None = None  # -1 means the whole vocabulary
    prompt_logprobs: int | None = None
    logit_bias: dict[int, float] | None = None  # -inf bans a token
    allowed_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    # Not a dataclass field, since it changes no result: it is neither compared nor a command's flag.
    output_kind = RequestOutputKind.CUMULATIVE

    def __init__(self, /, **options: Any) -> None:
        vars(self).update(_DEFAULTS, stop=[], stop_token_ids=[], bad_words=[])
        for name, value in options.items():
            if name not in _READERS:
                _check_no_effect(name, value, n=options.get("n"))
            elif value is None:
                if name == "max_tokens":
                    self.max_tokens = None
            # An untouched field is the default object itself, which keeps `checked` cheap.
            elif value is not _DEFAULTS[name]:
                setattr(self, name, _READERS[name](name, value))
        self._check_combinations()

    def checked(self) -> "SamplingParams":
        """An independent copy, checked, in the one spelling that the engine reads."""
        params = SamplingParams(**vars(self))
        if params.seed == -1:
            params.seed = None
        if params.temperature == 0:
            params.temperature, params.top_p, params.top_k, params.min_p = 0.0, 1.0, 0, 0.0
        else:
            params.temperature = max(params.temperature, _MIN_TEMPERATURE)
            params.top_p = max(params.top_p, _FLOAT32_MIN)
            params.top_k = min(max(params.top_k, 0), _INT32_MAX)
        return params

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def _check_combinations(self) -> None:
        if self.n > 1 and self.temperature == 0:
            raise ValueError(
                f"n={self.n} greedy samples would all be alike. Use n=1 or a temperature above 0."
            )
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise refusal("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)
        if self.stop and not self.detokenize:
            raise ValueError("stop strings need detokenize=True. Set it, or use stop_token_ids.")


def sampling_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """The `SamplingParams` keywords that a generation_config.json sets. Like vLLM, ignores `do_sample`."""
    names = (
        "temperature",
        "top_p",
        "top_k",
        "min_p",
        "presence_penalty",
        "frequency_penalty",
        "repetition_penalty",
        "skip_special_tokens",
    )
    found = {name: generation_config.get(name) for name in names}
    found["max_tokens"] = generation_config.get("max_new_tokens")
    return {name: value for name, value in found.items() if value is not None}


# A reader takes a field's name and value, and returns a plain copy of the value or refuses it.
_Reader = Callable[[str, Any], Any]


def _within(read: _Reader, low: float, high: float, expected: str) -> _Reader:
    def read_within(name: str, value: Any) -> Any:
        number = read(name, value)
        if not low <= number <= high:  # also true of NaN
            raise refusal(name, expected, number)
        return number

    return read_within


def _at_most(limit: int, read: _Reader) -> _Reader:
    def read_at_most(name: str, value: Any) -> Any:
        items = read(name, value)
        if items and len(items) > limit:
            raise ValueError(f"{name} has {len(items)} entries. Give at most {limit}.")
        return items

    return read_at_most


def _strings(name: str, value: Any) -> list[str]:
    items = plain(value)
    if isinstance(items, str):
        items = [items]
    if not is_collection(items):
        raise refusal(name, "a string or a list of strings", value)
    strings = [as_text(f"Each entry of {name}", item) for item in items]
    if "" in strings:
        raise ValueError(f"{name} holds an empty string, which would match everywhere. Remove it.")
    # Order breaks ties between stop strings, and a set's order changes with the process.
    return sorted(strings) if isinstance(value, Set) else strings


def _token_ids(name: str, value: Any) -> list[int]:
    ids = sorted(as_token_ids(name, list(value))) if isinstance(value, Set) else as_token_ids(name, value)
    if ids and min(ids) < 0:
        raise refusal(f"Each token id of {name}", "at least 0", min(ids))
    return ids


def _allowed_token_ids(name: str, value: Any) -> list[int]:
    if ids := _token_ids(name, value):
        return ids
    raise ValueError(f"{name} is empty, so no token could be chosen. Use None to allow them all.")


def _logit_bias(name: str, value: Any) -> dict[int, float] | None:
    if not isinstance(value, Mapping):
        raise refusal(name, "a dict from token id to bias", value)
    # JSON has only string keys.
    keys = [int(key) if isinstance(key, str) and key.isdecimal() else key for key in value]
    biases = {}
    for token_id, given in zip(_token_ids(f"the keys of {name}", keys), value.values(), strict=True):
        bias = biases[token_id] = as_float(f"{name}[{token_id}]", given)
        if not (abs(bias) <= _FLOAT32_MAX or bias == -math.inf):
            raise refusal(f"{name}[{token_id}]", "finite in float32, or -inf to ban the token", bias)
    return biases or None


def _output_kind(name: str, value: Any) -> RequestOutputKind:
    if not isinstance(value, RequestOutputKind):
        raise refusal(name, "a RequestOutputKind", value)
    return value


_penalty = _within(as_float, -2, 2, "in [-2, 2]")
_logprob_count = _within(as_int, -1, math.inf, "at least 0, or -1 for the whole vocabulary")
_READERS: dict[str, _Reader] = {
    "n": _within(as_int, 1, MAX_N, f"from 1 to {MAX_N}"),
    "seed": _within(as_int, -(2**63), 2**64 - 1, "in [-2**63, 2**64)"),
    "temperature": _within(as_float, 0, 2, "in [0, 2]"),
    "top_p": _within(as_float, math.ulp(0), 1, "in (0, 1]"),
    "top_k": _within(as_int, -1, math.inf, "at least 1, or 0 or -1 for off"),
    "min_p": _within(as_float, 0, 1, "in [0, 1]"),
    "presence_penalty": _penalty,
    "frequency_penalty": _penalty,
    "repetition_penalty": _within(as_float, _FLOAT32_MIN, _FLOAT32_MAX, "above 0 and finite in float32"),
    "max_tokens": _within(as_int, 1, math.inf, "at least 1, or None for all the remaining room"),
    "min_tokens": _within(as_int, 0, _INT32_MAX, "in [0, 2**31)"),
    "stop": _at_most(MAX_STOP_STRINGS, _strings),
    "stop_token_ids": _at_most(MAX_STOP_TOKEN_IDS, _token_ids),
    "bad_words": _at_most(MAX_BAD_WORDS, _strings),
    "logprobs": _logprob_count,
    "prompt_logprobs": _logprob_count,
    "logit_bias": _at_most(MAX_LOGIT_BIAS, _logit_bias),
    "allowed_token_ids": _allowed_token_ids,
    "ignore_eos": as_bool,
    "include_stop_str_in_output": as_bool,
    "detokenize": as_bool,
    "skip_special_tokens": as_bool,
    "spaces_between_special_tokens": as_bool,
    "output_kind": _output_kind,
}
_DEFAULTS = {name: getattr(SamplingParams, name, MISSING) for name in _READERS}

# vLLM's other fields, each with the values besides None at which it changes nothing.
_NO_EFFECT: dict[str, tuple[object, ...]] = {
    "best_of": (),  # and the value of n
    "extra_args": ({},),
    "flat_logprobs": (False,),
    "guided_decoding": (),
    "logits_processors": ([],),
    "logprob_token_ids": (),
    "output_text_buffer_length": (0,),
    "prompt_logprob_start": (),
    "prompt_logprob_token_ids": (),
    "repetition_detection": (),
    "routed_experts_prompt_start": (0,),
    "skip_clone": (False, True),
    "skip_reading_prefix_cache": (False,),
    "stream_interval": (1,),
    "structured_outputs": (),
    "thinking_token_budget": (),
    "trace_decode_token_ids": (),
    "truncate_prompt_tokens": (),
    "watermarking": (False,),
}


def _check_no_effect(name: str, value: Any, n: Any) -> None:
    if name not in _NO_EFFECT:
        raise ValueError(f"SamplingParams has no field {name!r}. {suggestion(name, _READERS, 'fields')}")
    harmless = (plain(n) or 1,) if name == "best_of" else _NO_EFFECT[name]
    if value is not None and plain(value) not in harmless:
        raise ValueError(f"jaxinfer does not support vLLM's sampling option {name}. Leave it unset.")
