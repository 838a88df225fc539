"""What a chat template reads and what it leaves out, learnt by rendering messages with marks for texts.

A template is a program, so its source says little about either.
"""

import contextlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxinfer.options.values import refusal
from jaxinfer.text._chat import Message, tool_schema

Render = Callable[..., str]  # takes messages and the template's variables

# Digits survive trimming, escaping and changes of case.
_MARKS = re.compile(r"90417\d{8}")


def _mark(index: int) -> str:
    return f"90417{index:08}"


@dataclass(frozen=True)
class Form:
    """How a template wants its messages."""

    roles_with_parts: frozenset[str] = frozenset()  # the others' content is a string
    one_system_message: bool = False
    object_arguments: bool = True  # whether a tool call's arguments may be an object
    text_arguments: bool = False  # and whether they may be JSON text
    shows_calls: bool = True  # those in an assistant's `tool_calls`
    tools_in_system: bool = False  # whether it reads them only from a system message, as JSON text

    def shaped(self, messages: list[Message], tools: Sequence[Any] | None = None) -> list[Message]:
        """From the messages of `read_messages`."""
        if tools and self.tools_in_system:
            first, *rest = messages if messages[0]["role"] == "system" else [_said("system", ""), *messages]
            messages = [
                {"tools": json.dumps(list(map(_function_of, tools)), ensure_ascii=False)} | first,
                *rest,
            ]
        return [self._message(message) for message in messages]

    def _message(self, message: Message) -> Message:
        role, texts = message["role"], message["content"]
        content: Any = "\n".join(texts)
        if (role if role in _PROBES else "user") in self.roles_with_parts:
            content = [{"type": "text", "text": text} for text in texts]
        if "tool_calls" not in message:
            return message | {"content": content}
        return message | {"content": content, "tool_calls": list(map(self._call, message["tool_calls"]))}

    def _call(self, call: Any) -> Any:
        if "arguments" not in call.get("function", {}):
            return call
        return {
            **call,
            "function": {**call["function"], "arguments": self._arguments(call["function"]["arguments"])},
        }

    def _arguments(self, given: Any) -> Any:
        """OpenAI's clients send JSON text, which may have been cut off. Most templates want objects."""
        if not isinstance(given, str):
            return given if self.object_arguments else json.dumps(given, ensure_ascii=False, default=repr)
        try:
            parsed = json.loads(given or "{}")
        except ValueError:
            parsed = None
        except RecursionError:  # where that happens depends on the caller's stack, and no prompt may
            raise ValueError("The arguments in tool_calls are nested too deeply. Flatten them.") from None
        if self.object_arguments and isinstance(parsed, dict):
            return parsed
        return given if self.text_arguments else {"arguments": given}


def _function_of(tool: Any) -> Any:
    if not isinstance(schema := tool_schema(tool), Mapping):
        raise refusal("Each of tools", "a function or its description", tool)
    return schema.get("function", schema)


def _said(role: str, text: str = "text") -> Message:
    return {"role": role, "content": [text]}


def _tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "text"}}}
    return {"type": "function", "function": {"name": name, "description": "text", "parameters": parameters}}


def _tool_turns(arguments: Any, result: str) -> list[Message]:
    call = {"id": "call00000", "type": "function", "function": {"name": "f", "arguments": arguments}}
    answer = _said("tool", result) | {"tool_call_id": call["id"], "name": "f"}
    return [_said("user"), _said("assistant", "") | {"tool_calls": [call]}, answer]


# For each role, a conversation in which its message has the mark. Later ones need the earlier roles' forms.
_PROBES = {
    "user": [_said("user", _mark(0))],
    "system": [_said("system", _mark(0)), _said("user")],
    "developer": [_said("developer", _mark(0)), _said("user")],
    "assistant": [_said("user"), _said("assistant", _mark(0)), _said("user")],
    "tool": _tool_turns({}, _mark(0)),
}


def find_form(render: Render) -> Form:
    """Strings and objects, except where only another form gets a text into the prompt."""

    def shows(form: Form, messages: list[Message], tools: Any = None) -> bool:
        try:
            return _mark(0) in render(form.shaped(messages, tools), tools=tools)
        except Exception:  # a template can raise anything
            return False

    def settle(form: Form, role: str) -> Form:
        parts = replace(form, roles_with_parts=form.roles_with_parts | {role})
        return parts if not shows(form, _PROBES[role]) and shows(parts, _PROBES[role]) else form

    form = Form()
    for role in ("user", "system", "developer", "assistant"):
        form = settle(form, role)
    form = replace(form, one_system_message=not shows(form, [_said("system"), *_PROBES["system"]]))
    # The call is tried without its result, whose form is not known yet.
    as_text = replace(form, object_arguments=False, text_arguments=True)
    if shows(as_text, _tool_turns('{"' + _mark(0), "")[:2]):
        form = replace(as_text, object_arguments=shows(form, _tool_turns({"x": _mark(0)}, "")[:2]))
    asked, called = _tool_turns({}, "")[:2]
    called["tool_calls"] = [_renamed(call, _mark(0)) for call in called["tool_calls"]]
    form = replace(
        form, shows_calls=any(shows(form, [asked, called], tools) for tools in (None, [_tool("f")]))
    )
    in_system, tools = replace(form, tools_in_system=True), [_tool(_mark(0))]
    if not shows(form, [asked], tools) and shows(in_system, [asked], tools):
        form = in_system
    return settle(form, "tool")


def prompt_with_a_call(render: Render, form: Form) -> str:
    """It shows how the template writes a call of `f`, or at least how it asks for one."""
    tools = [_tool("f")]
    for messages in (_tool_turns({"x": "text"}, "text"), [_said("user")]):
        with contextlib.suppress(Exception):  # a template can raise anything
            return render(form.shaped(messages, tools), tools=tools)
    return ""


def omissions(render: Render, form: Form, messages: list[Message], tools: Any) -> list[str]:
    """Names what is missing from the prompt. A template that only edits a text, say its thoughts, passes."""
    meanings: list[str] = []

    def mark(meaning: str) -> str:
        meanings.append(meaning)
        return _mark(len(meanings) - 1)

    def marked(message: Message) -> Message:
        meaning = f"a message with the role {message['role'][:40]!r}"
        message = message | {"content": [text and mark(meaning) for text in message["content"]]}
        if "tool_calls" in message:
            message["tool_calls"] = [_renamed(call, mark("a tool call")) for call in message["tool_calls"]]
        return message

    try:
        outline = form.shaped([marked(message) for message in messages])
        prompt = render(outline)
    except Exception:  # it needs the real texts, and with those it has not failed
        return []
    shown = set(_MARKS.findall(prompt))
    missing = [meaning for index, meaning in enumerate(meanings) if _mark(index) not in shown]
    with contextlib.suppress(Exception):  # one that fails without tools reads them
        if tools and not form.tools_in_system and prompt == render(outline, tools=None):
            missing.append("tools")
    return list(dict.fromkeys(missing))


def _renamed(call: Mapping[str, Any], name: str) -> dict[str, Any]:
    if "function" in call:
        return {**call, "function": {**call["function"], "name": name}}
    return {**call, "name": name}
