"""Anthropic's Messages API, translated to a chat and back."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field, SkipValidation

from jaxinfer.options.schema import Lacking
from jaxinfer.outputs import CompletionOutput
from jaxinfer.serve.blocks import FAILED, Block, BlockReply
from jaxinfer.serve.protocol import TranslatedBody, function_call, function_tool, text_as_parts
from jaxinfer.serve.replies import Fields
from jaxinfer.serve.wire import ApiError, named_event, to_json

# Claude Code's first system block. It changes with each request, which would defeat caching and replay.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header.*\n?")


class TextBlock(BaseModel):
    type: Literal["text"]
    text: str


TextBlocks = Annotated[list[TextBlock], Field(fail_fast=True), text_as_parts("text", list[TextBlock])]


class ThinkingBlock(BaseModel):
    type: Literal["thinking", "redacted_thinking"]  # only Anthropic can read the second
    thinking: str = ""


class ToolUseBlock(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: TextBlocks | None = None
    is_error: bool | None = None


AnyBlock = Annotated[TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")]


class Turn(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[AnyBlock], Field(fail_fast=True), text_as_parts("text", list[AnyBlock])]

    def messages(self) -> Iterator[Fields]:
        """Each result is a message of its own, and they come first."""
        texts, thoughts, calls, results = [], [], [], 0
        for block in self.content:
            if isinstance(block, TextBlock):
                texts.append(block.text)
            elif isinstance(block, ThinkingBlock):
                thoughts.append(block.thinking)
            elif isinstance(block, ToolUseBlock):
                calls.append(function_call(block.id, block.name, block.input))
            else:
                results += 1
                result = {"tool_call_id": block.tool_use_id, "is_error": block.is_error or None}
                yield {"role": "tool", "content": [part.text for part in block.content or []], **result}
        if texts or calls or thoughts or not results:
            reasoning = dict.fromkeys(("reasoning", "reasoning_content"), "\n".join(thoughts) or None)
            yield {"role": self.role, "content": texts, "tool_calls": calls, **reasoning}


class MessagesTool(BaseModel):
    type: Literal["custom"] | None = None  # Anthropic's own tools have no schema to show a model
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: list[dict[str, Any]] | None = Field(None, fail_fast=True)
    strict: bool | None = None

    def for_chat(self) -> Fields:
        description = self.description
        if self.input_examples:
            examples = json.dumps(self.input_examples, ensure_ascii=False)
            description = f"{description or ''}\nExamples of input: {examples}"
        return function_tool(self.name, description, self.input_schema, self.strict)


class MessagesToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def for_chat(self) -> str | Fields:
        named = {"type": "function", "function": {"name": self.name or ""}}
        return named if self.type == "tool" else "required" if self.type == "any" else self.type


class Thinking(BaseModel):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None


class OutputFormat(BaseModel):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(BaseModel):
    effort: str | None = Field(default=None, max_length=64)
    format: OutputFormat | None = None


class MessagesBody(TranslatedBody):
    LACKING: ClassVar[Lacking] = {**TranslatedBody.LACKING, "container": (), "mcp_servers": ([],)}
    SPELLINGS: ClassVar[dict[str, str]] = {"stop": "stop_sequences", "response_format": "output_config"}

    messages: list[Turn] = Field(min_length=1, fail_fast=True)
    system: TextBlocks | None = None
    stop_sequences: SkipValidation[list[str] | None] = None
    tools: list[MessagesTool] = Field([], fail_fast=True)
    tool_choice: MessagesToolChoice = MessagesToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older place of output_config.format

    def translated(self) -> Fields:
        system = [text for block in self.system or [] if (text := _BILLING_HEADER.sub("", block.text))]
        messages: list[Fields] = [{"role": "system", "content": system}] if system else []
        messages += [message for turn in self.messages for message in turn.messages()]
        # A template that continues a text cuts off all that follows it, which would be the calls.
        prefilled = messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]
        format = self.output_config.format or self.output_format
        if self.output_config.format and self.output_format:
            raise ValueError(
                "output_format and output_config.format both constrain the answer. Give only one."
            )
        budget = self.thinking.budget_tokens if self.thinking else None
        if budget is not None and (self.max_tokens is None or budget < self.max_tokens - 1):
            raise ValueError(
                "thinking.budget_tokens cannot be enforced, since only max_tokens ends thoughts. "
                'Raise it to max_tokens - 1, or give thinking as {"type": "adaptive"}.'
            )
        thinking = {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {}
        return {
            "messages": messages,
            "add_generation_prompt": not prefilled,
            "continue_final_message": prefilled,
            "stop": self.stop_sequences,
            "tools": [tool.for_chat() for tool in self.tools],
            "tool_choice": self.tool_choice.for_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "reasoning_effort": self.output_config.effort,
            "chat_template_kwargs": thinking | (self.chat_template_kwargs or {}),
            "response_format": format
            and {"type": "json_schema", "json_schema": {"schema": format.json_schema}},
        }


class MessagesReply(BlockReply):
    ID_PREFIX = "msg_"

    def _whole(self, sample: CompletionOutput, extras: Fields) -> str:
        def written(block: Block) -> str:
            """Arguments go in as the model wrote them."""
            text = to_json(_content(block, block.text))
            return text.removesuffix("{}}") + block.text + "}" if block.call else text

        rest = to_json(self._message() | self._stop(sample) | extras)
        return f'{rest[:-1]},"content":[{",".join(map(written, self._blocks))}]}}'

    def _opening(self) -> Iterator[str]:
        message: Fields = self._message() | {"content": [], "stop_reason": None, "stop_sequence": None}
        yield named_event("message_start", message=message | {"usage": self._usage() | {"output_tokens": 0}})

    def _block_start(self, block: Block) -> Iterator[str]:
        yield named_event("content_block_start", index=block.index, content_block=_content(block, ""))

    def _block_delta(self, block: Block, text: str) -> str:
        kind = "thinking" if block.is_thought else "text"
        delta = {"type": f"{kind}_delta", kind: text}
        delta = {"type": "input_json_delta", "partial_json": text} if block.call else delta
        return named_event("content_block_delta", index=block.index, delta=delta)

    def _block_end(self, block: Block) -> Iterator[str]:
        yield named_event("content_block_stop", index=block.index)

    def _ending(self, sample: CompletionOutput) -> Iterator[str]:
        yield named_event("message_delta", delta=self._stop(sample), usage=self._usage())
        yield named_event("message_stop")

    def _message(self) -> Fields:
        return self._head | {"type": "message", "role": "assistant", "usage": self._usage()}

    def _stop(self, sample: CompletionOutput) -> Fields:
        if sample.finish_reason == "length":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if sample.finish_reason != "stop":  # this API has no name for it, and others would pass for success
            raise ApiError(500, FAILED)
        if isinstance(sample.stop_reason, str) and not self._parser.calls:
            return {"stop_reason": "stop_sequence", "stop_sequence": sample.stop_reason}
        return {"stop_reason": "tool_use" if self._parser.calls else "end_turn", "stop_sequence": None}

    def _usage(self) -> Fields:
        cached = self._cached_tokens()
        usage = {
            "input_tokens": self._prompt_tokens - (cached or 0),
            "output_tokens": self._completion_tokens,
        }
        return usage if cached is None else usage | {"cache_read_input_tokens": cached}


def _content(block: Block, text: str) -> Fields:
    if call := block.call:
        return {"type": "tool_use", "id": call.id, "name": call.function.name, "input": {}}
    if block.is_thought:
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}
