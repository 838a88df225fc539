"""Qwen's XML arguments. Strings are bare and other values are JSON, so only the schema can type them.

A string with a rule, such as a pattern, is constrained as a JSON string, and read with or without its quotes.
"""

import re
from contextlib import suppress
from typing import Any

from jaxinfer.outputs import FunctionCall
from jaxinfer.text.replies import _schemas, _tags
from jaxinfer.text.replies._json import PYTHON_WORDS, after, next_is, to_json, whole_value
from jaxinfer.text.replies._tags import Part
from jaxinfer.text.replies.tools import Schema, Tools

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
# One newline on each side of a value is markup. A closer that no other tag follows is part of the value.
_PARAMETER = re.compile(
    r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))", re.DOTALL
)
_TYPES = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}


def read_function(text: str, at: int, tools: Tools) -> tuple[FunctionCall, int]:
    if not (head := _FUNCTION.match(text, at)):
        raise ValueError("not a call")
    known = tools.named(head[1])
    root = known.parameters if known else {}
    properties, members, at = (
        _schemas.mapping(_schemas.mapping(_schemas.resolved(root, root)).get("properties")),
        [],
        head.end(),
    )
    while not next_is("</function>", text, at):
        if not (found := _PARAMETER.match(text, at)):
            raise ValueError("not a parameter")
        branches = _schemas.branches(properties.get(found[1], {}), root)
        members.append(f"{to_json(found[1])}: {_typed(found[2], branches)}")
        at = found.end()
    return FunctionCall(head[1], "{" + ", ".join(members) + "}"), after("</function>", text, at)


def parameters(name: str, root: Schema) -> Part:
    """The parameters in the schema's order."""
    properties, required = _schemas.listed_parameters(name, root, "XML")
    if properties is None:
        head = _tags.regex(r"<parameter=[^>\n]+")
        return _tags.any_number(_tags.sequence(head, _tags.text_between(">\n", "\n</parameter>\n")))
    parts, budget = [_tags.literal("")], _schemas.Budget(name)
    for key, value in properties.items():
        ways = [budget.spend(_parameter(key, branch, root)) for branch in _schemas.branches(value, root)]
        parts.append(_tags.one_of(*ways) if key in required else _tags.optional(_tags.one_of(*ways)))
    return _tags.sequence(*parts)


def _parameter(key: str, branch: Any, root: Schema) -> Part:
    begin, end = f"<parameter={key}>\n", "\n</parameter>\n"
    if not _schemas.is_plain_string(branch):
        return _tags.tag(begin, _tags.json_value(_schemas.standing_alone(branch, root)), end)
    if words := _schemas.words(branch):
        return _tags.tag(begin, _tags.one_of(*map(_tags.literal, words)), end)
    return _tags.text_between(begin, end)


def _typed(text: str, branches: list[Any]) -> str:
    """As JSON: the text itself if the schema takes such a value, or else a string that holds it."""
    with suppress(ValueError):
        value = whole_value(PYTHON_WORDS.get(text.strip(), text))
        for branch in branches:
            kind = _schemas.mapping(branch).get("type")
            kind = "number" if kind == "integer" else kind
            if not _schemas.is_plain_string(branch) and kind in (None, _TYPES.get(value[0], "number")):
                return value
    return to_json(text)
