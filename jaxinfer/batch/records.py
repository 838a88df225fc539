"""Result format 1: a line of strict JSON for each item, with nothing that depends on scheduling."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

from jaxinfer.batch.input_file import Item
from jaxinfer.outputs import RequestOutput

FORMAT = 1

# JSON allows these inside a string, but Python's splitlines and some editors end a line at them.
_LINE_BREAKS = "\x85\u2028\u2029"


def make_stamp(input_digest: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that open every record and say which run it belongs to. The fingerprint follows them."""
    settings_digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]
    return {"format": FORMAT, "input_digest": input_digest, "settings_digest": settings_digest}


def result_fields(output: RequestOutput) -> dict[str, Any]:
    names = ("seed", "prompt", "prompt_token_ids", "prompt_logprobs", "outputs")
    return {name: _strict(getattr(output, name)) for name in names}


def error_fields(item: Item, error: str) -> dict[str, Any]:
    return {"seed": None, "line": item.line, "error": error}


def encode(record: Mapping[str, Any]) -> bytes:
    text = json.dumps(record, ensure_ascii=False, allow_nan=False)
    for character in _LINE_BREAKS:
        text = text.replace(character, f"\\u{ord(character):04x}")
    # Only a lone surrogate needs the handler, which spells it as JSON does.
    return text.encode(errors="backslashreplace") + b"\n"


def _strict(value: Any) -> Any:
    """JSON has no -inf, which is the logprob of a token that cannot be drawn, so that becomes null."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, list):
        return [_strict(entry) for entry in value]
    if isinstance(value, dict):
        return {key: _strict(entry) for key, entry in value.items()}
    return _strict(vars(value)) if is_dataclass(value) else value
