"""The ways in which models write tool calls. Each format reads its calls, and describes them to a grammar.

transformers' parser would write arguments anew, end a call inside a string, and raise on a broken one.
"""

import hashlib
import re
import string
from abc import ABC, abstractmethod
from collections.abc import Callable

from jaxinfer.outputs import FunctionCall
from jaxinfer.text.replies import _tags, _xml
from jaxinfer.text.replies._json import after, members_at, next_is, string_of, to_json, value_at, whole_value
from jaxinfer.text.replies._tags import Part
from jaxinfer.text.replies.tools import Schema, Tools
from jaxinfer.text.tokenizer import Tokenizer

Read = tuple[list[FunctionCall], int]  # the calls, and where their text ends


class CallFormat(ABC):
    SIGN: str  # a pattern in the prompts of a template that has this format
    OPENERS: tuple[str, ...]
    CLOSER = ""  # without one, calls are read when the output ends
    MARKERS: tuple[str, ...] = ()  # others of its strings that may be special tokens
    LEADS = False  # whether a call can only begin the reply
    SEPARATOR = "\n"

    @abstractmethod
    def read(self, text: str, at: int, tools: Tools, ended: bool) -> Read:
        """Reads from an opener, or raises ValueError. More text never changes what was read."""

    @abstractmethod
    def tag(self, name: str, schema: Schema) -> Part:
        """One call."""

    def only_calls(self, tools: Tools) -> Part:
        return _tags.one_or_more(self._each(tools), self.SEPARATOR, tools.parallel)

    def text_or_calls(self, tools: Tools) -> Part:
        return _tags.amid_text(self._each(tools), self.OPENERS[0], tools.parallel)

    def call_id(self, source: bytes) -> str:
        return "call_" + hashlib.sha256(source).hexdigest()[:24]

    def _each(self, tools: Tools) -> list[Part]:
        return [self.tag(name, schema) for name, schema in tools.enforced()]

    def _closed(self, text: str, at: int, ended: bool) -> int:
        """The closer may be a stop string, which is cut from the text."""
        return after(re.escape(self.CLOSER) + (r"|\Z" if ended else ""), text, at)


class Hermes(CallFormat):
    SIGN, OPENERS, CLOSER = r"<tool_call>\s*\{\W*(name|arguments)", ("<tool_call>",), "</tool_call>"

    def read(self, text: str, at: int, tools: Tools, ended: bool) -> Read:
        call, at = _json_call(text, after("<tool_call>", text, at))
        return [call], self._closed(text, at, ended)

    def tag(self, name: str, schema: Schema) -> Part:
        return _json_tag("<tool_call>\n", name, "arguments", schema, "\n</tool_call>")


class QwenXml(CallFormat):
    SIGN, OPENERS, CLOSER = r"<tool_call>\s*<function=", ("<tool_call>",), "</tool_call>"

    def read(self, text: str, at: int, tools: Tools, ended: bool) -> Read:
        call, at = _xml.read_function(text, after("<tool_call>", text, at), tools)
        return [call], self._closed(text, at, ended)

    def tag(self, name: str, schema: Schema) -> Part:
        begin = f"<tool_call>\n<function={name}>\n"
        return _tags.tag(begin, _xml.parameters(name, schema), "</function>\n</tool_call>")


class Llama3(CallFormat):
    SIGN, OPENERS, LEADS = r'\{"name": "f", "parameters": \{"x"', ("<|python_tag|>", "{"), True

    def read(self, text: str, at: int, tools: Tools, ended: bool) -> Read:
        call, at = _json_call(text, after(r"(<\|python_tag\|>)?", text, at))
        if not tools.named(call.name):  # nothing else tells a call from an answer in JSON
            raise ValueError("no such function")
        return [call], at

    def tag(self, name: str, schema: Schema) -> Part:
        return _json_tag("", name, "parameters", schema, "")

    def only_calls(self, tools: Tools) -> Part:
        """Only one, since Llama's templates take no more."""
        return _tags.sequence(
            _tags.optional(_tags.literal(self.OPENERS[0])), _tags.one_of(*self._each(tools))
        )

    def text_or_calls(self, tools: Tools) -> Part:
        return _tags.one_of(self.only_calls(tools), _tags.regex(r"\s*([^\s{<]|<[^|])(.|\n)*"))


class Mistral(CallFormat):
    """From version 11 of its tokenizer. It reads the older form too."""

    SIGN, OPENERS, SEPARATOR = r"\[TOOL_CALLS\]\w+\[", ("[TOOL_CALLS]",), ""
    MARKERS = ("[ARGS]", "[CALL_ID]")
    _NAME = re.compile(r"\s*([^\s\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\]")

    def read(self, text: str, at: int, tools: Tools, ended: bool) -> Read:
        at = after(r"\[TOOL_CALLS\]", text, at)
        if named := self._NAME.match(text, at):
            arguments, at = value_at(text, named.end())
            return [FunctionCall(named[1], _object(arguments))], at
        calls: list[FunctionCall] = []
        while not (calls and next_is("]", text, at)):
            call, at = _json_call(text, after("," if calls else r"\[", text, at))
            calls.append(call)
        return calls, after(r"\]", text, at)

    def tag(self, name: str, schema: Schema) -> Part:
        return _tags.tag(f"[TOOL_CALLS]{name}[ARGS]", _tags.json_value(schema), "")

    def call_id(self, source: bytes) -> str:
        """Mistral's templates take nine letters or digits."""
        symbols = string.ascii_letters + string.digits
        return "".join(symbols[byte % len(symbols)] for byte in hashlib.sha256(source).digest()[:9])


class MistralList(Mistral):
    """Before version 11, all calls are in one JSON list."""

    SIGN, SEPARATOR = r"\[TOOL_CALLS\]\s*\[", ", "

    def tag(self, name: str, schema: Schema) -> Part:
        return _json_tag("", name, "arguments", schema, "")

    def only_calls(self, tools: Tools) -> Part:
        return _tags.tag("[TOOL_CALLS]", _tags.sequence(_tags.regex(r" ?\["), super().only_calls(tools)), "]")

    def text_or_calls(self, tools: Tools) -> Part:
        return _tags.amid_text([self.only_calls(tools)], "[TOOL_CALLS]", several=False)


_BY_NAME: dict[str, Callable[[], CallFormat]] = {
    "granite4": Hermes,
    "hermes": Hermes,
    "llama3_json": Llama3,
    "mistral": MistralList,
    "qwen3_coder": QwenXml,
    "qwen3_xml": QwenXml,
}


def find_format(tokenizer: Tokenizer, chat_template: str | None, parser: str | None) -> CallFormat | None:
    """The one that `parser` names, or else the one in which the template shows a call."""
    if parser == "mistral" and tokenizer.pieces.backend.token_to_id("[ARGS]") is not None:
        return Mistral()
    if parser:
        return _BY_NAME[parser]()
    prompt, kinds = (
        tokenizer.prompt_with_a_call(chat_template),
        (QwenXml, Hermes, Mistral, MistralList, Llama3),
    )
    return next((kind() for kind in kinds if re.search(kind.SIGN, prompt)), None)


def _json_call(text: str, at: int) -> tuple[FunctionCall, int]:
    members, at = members_at(text, at)
    name = string_of(members.pop("name", ""))
    arguments = members.pop("arguments", None) or members.pop("parameters", "{}")
    if not name or members.keys() - {"id", "type"}:  # any other member would be lost
        raise ValueError("not a call")
    return FunctionCall(name, _object(arguments)), at


def _object(value: str) -> str:
    """Some models put the arguments in a string, as OpenAI's API does."""
    arguments = string_of(value) if value.startswith('"') else value
    if not whole_value(arguments).startswith("{"):
        raise ValueError("not an object")
    return arguments


def _json_tag(begin: str, name: str, key: str, schema: Schema, end: str) -> Part:
    return _tags.tag(f'{begin}{{"name": {to_json(name)}, "{key}": ', _tags.json_value(schema), "}" + end)
