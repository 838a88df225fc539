"""Takes a schema apart, for the formats whose arguments are not one JSON object."""

import json
from typing import Any

from jaxinfer.options.structured import MAX_CHARS
from jaxinfer.text.replies._json import to_json
from jaxinfer.text.replies._tags import Part
from jaxinfer.text.replies.tools import Schema

NOTES = {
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


class Budget:
    """Limits the size of one function's grammar, each of whose values has its own copy of the definitions."""

    def __init__(self, name: str) -> None:
        self._name, self._left = name, MAX_CHARS

    def spend(self, part: Part) -> Part:
        self._left -= len(to_json(part))
        if self._left < 0:
            raise ValueError(
                f"tools has parameters for {self._name[:64]!r} that are too large. Use fewer $refs."
            )
        return part


def listed_parameters(name: str, root: Schema, language: str) -> tuple[Schema | None, list[str]]:
    """Each one's schema, or None if any may be given, and the names of those that are required."""
    schema = mapping(resolved({key: value for key, value in root.items() if key != "type"}, root))
    if unknown := rules_between_members(schema):
        raise ValueError(
            f"tools has {min(unknown)!r} at the top of the parameters of {name[:64]!r}, where it cannot be "
            f"enforced in this model's {language} calls. Describe each parameter under properties."
        )
    properties = mapping(schema.get("properties"))
    is_open = not properties and schema.get("additionalProperties", True)
    return None if is_open else properties, schema.get("required", [])


def rules_between_members(schema: Schema) -> set[str]:
    """An object's keywords that a list of its members cannot enforce."""
    properties, required = mapping(schema.get("properties")), schema.get("required", [])
    unknown = schema.keys() - NOTES - {"type", "properties", "required", "additionalProperties"}
    if not isinstance(required, list) or any(str(key) not in properties for key in required):
        unknown.add("required")
    if not properties and isinstance(schema.get("additionalProperties"), dict):
        unknown.add("additionalProperties")
    return unknown


def is_plain_string(branch: Any) -> bool:
    rules = mapping(branch).keys() - NOTES - {"type", "enum", "const"}
    if not isinstance(branch, dict) or rules:
        return False
    if branch.keys() & {"enum", "const"}:
        return bool(words(branch)) and branch.get("type", "string") == "string"
    return branch.get("type") == "string"


def words(branch: Schema) -> list[str]:
    """The values that it lists, if they are all strings."""
    listed = [branch["const"]] if "const" in branch else branch.get("enum")
    return listed if isinstance(listed, list) and all(isinstance(word, str) for word in listed) else []


def branches(schema: Any, root: Schema) -> list[Any]:
    """Schemas that together allow the same values, each of one type where that is easy to say."""
    done, waiting = [], [schema]
    for _ in range(_MAX_BRANCHES):  # references may go round in a circle
        if not waiting or len(waiting) > _MAX_BRANCHES:
            break
        branch = mapping(given := resolved(waiting.pop(), root))
        if branch.keys() - NOTES == {"anyOf"} and isinstance(branch["anyOf"], list):
            waiting += branch["anyOf"]
        elif isinstance(branch.get("type"), list) and not branch.keys() & {"enum", "const"}:
            waiting += [branch | {"type": kind} for kind in branch["type"]]
        else:
            done.append(given)
    return [schema] if waiting or not done else done


def resolved(schema: Any, root: Schema) -> Any:
    """What a lone reference to a definition stands for."""
    if mapping(schema).keys() - NOTES == {"$ref"}:
        match str(schema["$ref"]).split("/"):
            case ["#", place, name]:
                return mapping(root.get(place)).get(name, schema)
    return schema


def standing_alone(branch: Any, root: Schema) -> Any:
    """References count from the root, so it comes along."""
    if '"$ref"' not in to_json(branch):
        return branch
    moved = to_json({"allOf": [branch], "$defs": {"root": root}}).replace(
        '"$ref": "#', '"$ref": "#/$defs/root'
    )
    return json.loads(moved)


def mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
