"""One sequence on its way through the engine."""

import math
from array import array
from dataclasses import dataclass, field

from jaxinfer.outputs import Logprob
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.text.detokenizer import Detokenizer
from jaxinfer.text.tokenizer import Tokenizer

KV_POOL = "kv_pool"


@dataclass(eq=False, slots=True)
class Request:
    """Generates until it has `max_length` tokens. If it starts with that many, it only scores them."""

    token_ids: array  # of int32: the prompt, then the output that has been read back
    prompt_length: int
    max_length: int
    params: SamplingParams
    seed: int = 0
    limited_by_pool: bool = False  # whether `max_length` is just what the KV pool holds
    eos_token_id: int | None = None  # ends the request with no stop reason
    stop_ids: frozenset[int] = frozenset()  # all ids that end the request
    early_banned_ids: frozenset[int] = frozenset()  # those that min_tokens rules out
    bad_words: list[list[int]] = field(default_factory=list)
    tokenizer: Tokenizer | None = None  # None if no text is wanted
    detokenizer: Detokenizer | None = None
    scores_prompt: bool = False
    unscored: range = range(0)  # given tokens whose logprobs are wanted and not yet dispatched
    cache_salt: str | None = None  # only requests with the same salt share pages
    keeps_pages: bool = False  # once all is computed, its pages move to `kept_pages`

    # The scheduler runs a step ahead of the results, so these count work that was dispatched.
    seat: int | None = None
    computed: int = 0
    unread: int = 0  # tokens drawn on the device
    pages: list[int] = field(default_factory=list)
    kept_pages: list[int] = field(default_factory=list)  # held until the request is aborted
    published_pages: int = 0
    page_hashes: list[bytes] = field(default_factory=list)
    cached_tokens: int | None = None  # at first admission

    # With speculation.
    unsettled: int = 0  # drafts that `computed` and `unread` count, but that may yet be rejected
    imported: int = 0  # positions up to the end of its last imported page
    undrafted: int = 0  # its last computed positions that a draft model has not read
    drafted_pages: int = 0

    prompt_logprobs: list[dict[int, Logprob]] = field(default_factory=list)  # from the second token on
    output_logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)  # of a given output
    is_greedy: bool = True  # whether every scored output token was the likeliest
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    done: bool = False  # set last, so that other threads see only whole results
    error: BaseException | None = None

    @property
    def length(self) -> int:
        return len(self.token_ids) + self.unread

    @property
    def uncomputed(self) -> int:
        """The last token of all needs no KV."""
        return min(len(self.token_ids) + self.unread, self.max_length - 1) - self.computed

    def append(self, token_id: int) -> None:
        """Take a drawn token, and set the finish reason if it ends the request."""
        self.token_ids.append(token_id)
        has_text = True
        if token_id in self.stop_ids:
            self.finish_reason = "stop"
            self.stop_reason = None if token_id == self.eos_token_id else token_id
            has_text = self.params.include_stop_str_in_output
        elif len(self.token_ids) == self.max_length:
            self.finish_reason, self.stop_reason = "length", KV_POOL if self.limited_by_pool else None
        if (
            has_text
            and self.detokenizer
            and (stop := self.detokenizer.add(token_id))
            and self.finish_reason != "stop"
        ):
            self.finish_reason, self.stop_reason = "stop", stop

    def add_score(self, value: float, greedy_token: int) -> None:
        position = self.prompt_length + len(self.scores)
        self.scores.append(value)
        self.is_greedy &= self.token_ids[position] == greedy_token
        if position == self.max_length - 1:
            self.finish_reason = "length"

    def fail(self) -> None:
        """The model's values are not finite. Given tokens that have no logprob yet get NaN."""
        if self.scores_prompt:
            for position in range(1 + len(self.prompt_logprobs), self.prompt_length):
                self.prompt_logprobs.append(self.logprobs_at(position, math.nan, None, [], []))
        if len(self.token_ids) == self.max_length:  # it only scores
            self.scores += [math.nan] * (self.max_length - self.prompt_length - len(self.scores))
            self.is_greedy = False
        self.finish_reason = "error"

    def logprobs_at(
        self, position: int, value: float, rank: int | None, top_ids: list[int], top_values: list[float]
    ) -> dict[int, Logprob]:
        """The token at `position` first, and then the likeliest, which are ranked by their order."""
        entries = {self.token_ids[position]: Logprob(value, rank)}
        for place, token in enumerate(top_ids):
            entries[token] = Logprob(top_values[place], place + 1)
        if self.tokenizer:
            before = self.token_ids[max(0, position - 3) : position]
            for token, entry in entries.items():
                entry.decoded_token = self.tokenizer.token_text(token, before)
        return entries
