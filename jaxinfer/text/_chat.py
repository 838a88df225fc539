"""Prepare messages and templates for transformers' chat renderer."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from jaxinfer._values import as_text, refusal

# Midnight on 26 July 2024, which Llama 3's templates default to. Spelt out, so no locale applies.
_DATE = {
    "Y": "2024", "y": "24", "C": "20", "G": "2024",
    "m": "07", "-m": "7", "B": "July", "b": "Jul", "h": "Jul",
    "d": "26", "-d": "26", "e": "26", "j": "208", "-j": "208",
    "A": "Friday", "a": "Fri", "u": "5", "w": "5", "U": "29", "V": "30", "W": "30",
    "H": "00", "-H": "0", "I": "12", "-I": "12", "M": "00", "S": "00", "f": "000000", "p": "AM",
    "Z": "", "z": "", "F": "2024-07-26", "D": "07/26/24", "x": "07/26/24",
    "R": "00:00", "T": "00:00:00", "X": "00:00:00", "c": "Fri Jul 26 00:00:00 2024",
}  # fmt: skip
# transformers lets no function into a template, so the clock is shadowed from within, by a macro.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% for part in format.split('%%') %}{{ part"
    + "".join(f"|replace('%{directive}', '{text}')" for directive, text in _DATE.items())
    + " }}{{ '' if loop.last else '%' }}{% endfor %}{% endmacro %}\n"
)


def with_fixed_date(template: str) -> str:
    return _FIXED_CLOCK + template if "strftime_now" in template else template


def parse_messages(conversation: Any) -> list[dict[str, Any]]:
    """Copies of the messages, each with one string as its content."""
    if isinstance(conversation, str) or not isinstance(conversation, Sequence) or not conversation:
        raise refusal("A conversation", "a list of at least one message", conversation)
    return [_parse_message(f"message {index}", message) for index, message in enumerate(conversation)]


def _parse_message(name: str, message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise refusal(name, 'a dict with a "role" and a "content"', message)
    parsed = {key: value for key, value in message.items() if value is not None}
    role = as_text(f"The role of {name}", parsed.get("role"))
    # An assistant may say nothing, as when it only calls tools.
    content = parsed.get("content", "" if role == "assistant" else None)
    if isinstance(content, list | tuple):
        content = "\n".join(_part_text(name, part) for part in content)
    parsed["content"] = as_text(f"The content of {name}", content)
    if calls := parsed.pop("tool_calls", None):
        try:
            parsed["tool_calls"] = [_parse_tool_call(call) for call in calls]
        except (AttributeError, RecursionError, TypeError, ValueError):
            expected = 'a list like [{"function": {"name": name, "arguments": JSON}}]'
            raise refusal(f"The tool_calls of {name}", expected, calls) from None
    return parsed


def _part_text(name: str, part: Any) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, Mapping) and part.get("type", "text") in ("text", "input_text", "output_text"):
        return as_text(f'The "text" of a part of {name}', part.get("text"))
    raise refusal(f"Each part of {name}", 'text, as in {"type": "text", "text": ...}', part)


def _parse_tool_call(call: Any) -> Any:
    """OpenAI's clients send arguments as JSON text, where templates expect an object."""
    arguments = call.get("function", {}).get("arguments")
    if not isinstance(arguments, str):
        return call
    return {**call, "function": {**call["function"], "arguments": json.loads(arguments or "{}")}}
