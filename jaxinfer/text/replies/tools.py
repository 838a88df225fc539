"""The functions that a chat offers, and which of them its reply may or must call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxinfer.options.values import as_bool, as_text, refusal
from jaxinfer.text._chat import tool_schema

Schema = Mapping[str, Any]

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_CHOICES = '"auto", "none", "required" or {"type": "function", "function": {"name": name}}'


@dataclass(frozen=True)
class Function:
    name: str
    parameters: Schema
    strict: bool


@dataclass(frozen=True)
class Tools:
    functions: Sequence[Function]  # those that may be called
    required: bool = False  # whether the reply is calls and nothing else
    parallel: bool = True
    narrowed: bool = False  # whether the prompt shows more functions than these

    @property
    def constrained(self) -> bool:
        strict = any(function.strict for function in self.functions)
        return strict or self.required or self.narrowed or not self.parallel

    def named(self, name: str) -> Function | None:
        return next((function for function in self.functions if function.name == name), None)

    def enforced(self) -> list[tuple[str, Schema]]:
        """Each name, with the schema that a grammar holds its arguments to."""
        schemas: list[tuple[str, Schema]] = [
            (each.name, {"type": "object", **(each.parameters if each.strict or self.required else {})})
            for each in self.functions
        ]
        for name, schema in schemas:
            if schema["type"] != "object":
                raise ValueError(
                    f'tools has parameters for {name[:64]!r} whose type is not "object". Make it so.'
                )
        return schemas


def read_tools(tools: Sequence[Any] | None, choice: Any, parallel: bool) -> Tools | None:
    """From OpenAI's `tools`, `tool_choice` and `parallel_tool_calls`. None if nothing may be called."""
    if choice == "none" or (not tools and choice in (None, "auto")):
        return None
    functions = [_read_function(f"tools[{place}]", tool) for place, tool in enumerate(tools or [])]
    if not functions:
        raise ValueError("tool_choice asks for a call, and there are no tools. Give some, or leave it out.")
    if choice in (None, "auto", "required"):
        return Tools(functions, choice == "required", parallel)
    match choice:
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as some},
        }:
            return Tools(_chosen(functions, some), mode == "required", parallel, narrowed=True)
    return Tools(_chosen(functions, [choice]), required=True, parallel=False)


def _chosen(functions: list[Function], choices: Sequence[Any]) -> list[Function]:
    offered, names = {function.name for function in functions}, set()
    for choice in choices:
        match choice:
            case {"function": {"name": str(name)}} if name in offered:
                names.add(name)
            case {"function": {"name": str(name)}}:
                raise ValueError(f"tool_choice names {name[:64]!r}, which is not in tools. Name one that is.")
            case _:
                raise refusal("tool_choice", _CHOICES, choice)
    return [function for function in functions if function.name in names]


def _read_function(place: str, tool: Any) -> Function:
    tool = tool_schema(tool)
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not function.get("name"):
        raise refusal(
            place, 'like {"type": "function", "function": {"name": name, "parameters": schema}}', tool
        )
    parameters = function.get("parameters") or _NO_PARAMETERS
    if not isinstance(parameters, Mapping):
        raise refusal(f"{place}.parameters", "a JSON schema", parameters)
    strict = as_bool(f"{place}.strict", function.get("strict") or False)
    return Function(as_text(f"{place}.name", function["name"]), parameters, strict)
