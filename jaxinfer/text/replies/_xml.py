"""Qwen's XML arguments. Strings are bare and other values are JSON, so only the schema can type them.

A string with a rule, such as a pattern, is constrained as a JSON string, and read with or without its quotes.
"""

import json
import re
from contextlib import suppress
from typing import Any

from jaxinfer.options.structured import MAX_CHARS
from jaxinfer.outputs import FunctionCall
from jaxinfer.text.replies import _tags
from jaxinfer.text.replies._json import after, next_is, to_json, whole_value
from jaxinfer.text.replies._tags import Part
from jaxinfer.text.replies.tools import Schema, Tools

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
# One newline on each side of a value is markup. A closer that no other tag follows is part of the value.
_PARAMETER = re.compile(
    r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))", re.DOTALL
)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Qwen's templates write them
_TYPES = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}
_NOTES = {
    "$comment",
    "$defs",
    "$schema",
    "default",
    "definitions",
    "deprecated",
    "description",
    "examples",
    "title",
}
_MAX_BRANCHES = 256


def read_function(text: str, at: int, tools: Tools) -> tuple[FunctionCall, int]:
    if not (head := _FUNCTION.match(text, at)):
        raise ValueError("not a call")
    known = tools.named(head[1])
    root = known.parameters if known else {}
    properties, members, at = _mapping(_mapping(_resolved(root, root)).get("properties")), [], head.end()
    while not next_is("</function>", text, at):
        if not (found := _PARAMETER.match(text, at)):
            raise ValueError("not a parameter")
        branches = _branches(properties.get(found[1], {}), root)
        members.append(f"{to_json(found[1])}: {_typed(found[2], branches)}")
        at = found.end()
    return FunctionCall(head[1], "{" + ", ".join(members) + "}"), after("</function>", text, at)


def parameters(name: str, root: Schema) -> Part:
    """The parameters in the schema's order."""
    schema = _mapping(_resolved({key: value for key, value in root.items() if key != "type"}, root))
    properties, required = _mapping(schema.get("properties")), schema.get("required", [])
    unknown = schema.keys() - _NOTES - {"type", "properties", "required", "additionalProperties"}
    if not isinstance(required, list) or any(str(key) not in properties for key in required):
        unknown.add("required")
    if not properties and isinstance(schema.get("additionalProperties"), dict):
        unknown.add("additionalProperties")
    if unknown:
        raise ValueError(
            f"tools has {min(unknown)!r} at the top of the parameters of {name[:64]!r}, where it cannot be "
            "enforced in this model's XML calls. Describe each parameter under properties."
        )
    if not properties and schema.get("additionalProperties", True):
        head = _tags.regex(r"<parameter=[^>\n]+")
        return _tags.any_number(_tags.sequence(head, _tags.text_between(">\n", "\n</parameter>\n")))
    parts, size = [_tags.literal("")], 0
    for key, value in properties.items():
        ways = []
        for branch in _branches(value, root):
            ways.append(_parameter(key, branch, root))
            if (
                size := size + len(to_json(ways[-1]))
            ) > MAX_CHARS:  # each has its own copy of the definitions
                raise ValueError(
                    f"tools has parameters for {name[:64]!r} that are too large. Use fewer $refs."
                )
        parts.append(_tags.one_of(*ways) if key in required else _tags.optional(_tags.one_of(*ways)))
    return _tags.sequence(*parts)


def _parameter(key: str, branch: Any, root: Schema) -> Part:
    begin, end = f"<parameter={key}>\n", "\n</parameter>\n"
    if not _is_bare(branch):
        return _tags.tag(begin, _tags.json_value(_standing_alone(branch, root)), end)
    if words := _words(branch):
        return _tags.tag(begin, _tags.one_of(*map(_tags.literal, words)), end)
    return _tags.text_between(begin, end)


def _typed(text: str, branches: list[Any]) -> str:
    """As JSON: the text itself if the schema takes such a value, or else a string that holds it."""
    with suppress(ValueError):
        value = whole_value(_PYTHON_WORDS.get(text.strip(), text))
        for branch in branches:
            kind = _mapping(branch).get("type")
            kind = "number" if kind == "integer" else kind
            if not _is_bare(branch) and kind in (None, _TYPES.get(value[0], "number")):
                return value
    return to_json(text)


def _is_bare(branch: Any) -> bool:
    rules = _mapping(branch).keys() - _NOTES - {"type", "enum", "const"}
    if not isinstance(branch, dict) or rules:
        return False
    if branch.keys() & {"enum", "const"}:
        return bool(_words(branch)) and branch.get("type", "string") == "string"
    return branch.get("type") == "string"


def _words(branch: Schema) -> list[str]:
    """The values that it lists, if they are all strings."""
    listed = [branch["const"]] if "const" in branch else branch.get("enum")
    return listed if isinstance(listed, list) and all(isinstance(word, str) for word in listed) else []


def _branches(schema: Any, root: Schema) -> list[Any]:
    """Schemas that together allow the same values, each of one type where that is easy to say."""
    done, waiting = [], [schema]
    for _ in range(_MAX_BRANCHES):  # references may go round in a circle
        if not waiting or len(waiting) > _MAX_BRANCHES:
            break
        branch = _mapping(given := _resolved(waiting.pop(), root))
        if branch.keys() - _NOTES == {"anyOf"} and isinstance(branch["anyOf"], list):
            waiting += branch["anyOf"]
        elif isinstance(branch.get("type"), list) and not branch.keys() & {"enum", "const"}:
            waiting += [branch | {"type": kind} for kind in branch["type"]]
        else:
            done.append(given)
    return [schema] if waiting or not done else done


def _resolved(schema: Any, root: Schema) -> Any:
    """What a lone reference to a definition stands for."""
    if _mapping(schema).keys() - _NOTES == {"$ref"}:
        match str(schema["$ref"]).split("/"):
            case ["#", place, name]:
                return _mapping(root.get(place)).get(name, schema)
    return schema


def _standing_alone(branch: Any, root: Schema) -> Any:
    """References count from the root, so it comes along."""
    if '"$ref"' not in to_json(branch):
        return branch
    moved = to_json({"allOf": [branch], "$defs": {"root": root}}).replace(
        '"$ref": "#', '"$ref": "#/$defs/root'
    )
    return json.loads(moved)


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
