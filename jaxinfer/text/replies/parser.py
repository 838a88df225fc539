"""Splits a sample's text into thoughts, content and tool calls. How the text is cut changes nothing."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from jaxinfer.outputs import CompletionOutput, RequestOutput, ToolCall
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.text.replies._marked_text import MarkedText
from jaxinfer.text.replies.form import ReplyForm
from jaxinfer.text.replies.formats import CallFormat
from jaxinfer.text.tokenizer import Tokenizer

# Each costs a pass over the rest of the text, and a model in a loop may write thousands.
_MAX_BROKEN_CALLS = 64


@dataclass(frozen=True)
class Thought:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


Piece = Thought | Content | ToolCall


def gathered(pieces: Sequence[Piece]) -> tuple[str, str, list[ToolCall]]:
    """The thoughts, the content and the calls."""
    thoughts = "".join(piece.text for piece in pieces if isinstance(piece, Thought))
    content = "".join(piece.text for piece in pieces if isinstance(piece, Content))
    return thoughts, content, [piece for piece in pieces if isinstance(piece, ToolCall)]


def digest_of(prompt_ids: Sequence[int]) -> str:
    return hashlib.sha256(np.asarray(prompt_ids, "<i4").tobytes()).hexdigest()


def parse_replies(
    output: RequestOutput, form: ReplyForm, tokenizer: Tokenizer, params: SamplingParams
) -> None:
    """Fills in the parts of each finished sample."""
    new_parser = parsers_for(form, tokenizer, output.prompt_token_ids, params)
    for sample in output.outputs:
        thoughts, sample.content, calls = gathered(new_parser((output.seed or 0) + sample.index).feed(sample))
        sample.reasoning, sample.tool_calls = thoughts or None, calls if form.tools else None


def parsers_for(
    form: ReplyForm, tokenizer: Tokenizer, prompt_ids: Sequence[int], params: SamplingParams
) -> Callable[[int], "ReplyParser"]:
    """Makes the parser of a prompt's sample from its seed."""
    digest = digest_of(prompt_ids)
    return lambda seed: ReplyParser(
        form, MarkedText(tokenizer, prompt_ids, params, form.markers), f"{digest} {seed}"
    )


class ReplyParser:
    """Holds text back for as long as it may turn out to be markup. A call comes out whole.

    Newlines beside the markers of thoughts are markup, and so is whitespace before a call and after the last.
    """

    def __init__(self, form: ReplyForm, text: MarkedText, identity: str) -> None:
        self._form, self._format, self._text = form, form.format, text
        self.identity = identity  # what ids are made from, so that a replay has the same ones
        self.calls = self._broken_calls = 0
        self._thoughts_end = 0  # in the text, with their markers
        self._held, self._ended = "", False
        self._may_think, self._thinking = form.thoughts is not None and not form.thinking, form.thinking
        self._after_marker, self._after_call = form.thinking, False

    @property
    def thought_tokens(self) -> int:
        return self._text.tokens_before(self._thoughts_end)

    def feed(self, sample: CompletionOutput) -> list[Piece]:
        """Takes what is new in a sample."""
        text = self._text.add(sample.text, sample.token_ids)
        self._held += text
        self._ended = sample.finished()
        return [piece for piece in self._pieces(len(text)) if isinstance(piece, ToolCall) or piece.text]

    def _pieces(self, fresh: int) -> Iterator[Piece]:
        if thoughts := self._form.thoughts:
            opener, closer = thoughts
            if self._may_think:
                if self._may_begin_with(opener):
                    return
                self._may_think = False
                if self._held.lstrip().startswith(opener):
                    self._held, self._thinking = self._held.partition(opener)[2], True
                    self._after_marker = True
            self._drop_newlines()
            if self._thinking:
                thought, closed, rest = self._held.partition(closer)
                self._thoughts_end = self._text.length - len(rest)
                if not closed:
                    yield Thought(self._take_certain(closer, "\n"))
                    return
                yield Thought(thought.rstrip("\n"))
                self._held, self._thinking, self._after_marker = rest, False, True
                self._drop_newlines()
        yield from self._answer(fresh)

    def _answer(self, fresh: int) -> Iterator[Piece]:
        while (format := self._format) and (tools := self._form.tools):
            if format.LEADS and self._may_begin_with(*format.OPENERS):
                return
            if (at := self._next_opener(format)) < 0:
                break
            yield Content(before := self._take(len(self._held[:at].rstrip())))
            at -= len(before)
            closing = format.CLOSER and format.CLOSER in self._held[-fresh - len(format.CLOSER) :]
            if not (closing or self._ended):
                return
            try:
                calls, end = format.read(self._held, at, tools, self._ended)
            except ValueError:
                if not self._ended:  # the closer may have been inside an argument
                    return
                yield Content(self._take(at + 1))
                self._broken_calls += 1
                self._format = None if format.LEADS or self._broken_calls == _MAX_BROKEN_CALLS else format
                continue
            self._take(end)
            self._after_call = True
            for call in calls:
                yield ToolCall(format.call_id(f"{self.identity} {self.calls}".encode()), call)
                self.calls += 1
        if self._after_call and self._held.isspace():
            return
        opener = self._format and self._format.OPENERS[0]
        yield Content(self._take_certain(opener, None) if opener else self._take(len(self._held)))

    def _next_opener(self, format: CallFormat) -> int:
        if not format.LEADS:
            return self._held.find(format.OPENERS[0])
        if (start := self._held.lstrip()).startswith(format.OPENERS):
            return len(self._held) - len(start)
        self._format = None
        return -1

    def _may_begin_with(self, *markers: str) -> bool:
        """Whether it takes more text to tell."""
        start = self._held.lstrip()
        return not self._ended and any(marker.startswith(start) and marker != start for marker in markers)

    def _drop_newlines(self) -> None:
        if self._after_marker:
            self._held = self._held.lstrip("\n")
            self._after_marker = not self._held

    def _take_certain(self, marker: str, spaces: str | None) -> str:
        """All but what may begin the marker, and the spaces before that."""
        if self._ended:
            return self._take(len(self._held))
        begun = next(size for size in reversed(range(len(marker))) if self._held.endswith(marker[:size]))
        return self._take(len(self._held[: len(self._held) - begun].rstrip(spaces)))

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        self._after_call &= not taken
        return taken
