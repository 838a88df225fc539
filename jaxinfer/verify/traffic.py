"""The requests that are checked, and their results in a form that compares bit for bit."""

import random
import struct
import zlib
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from jaxinfer.lora import LoRARequest
from jaxinfer.outputs import Logprob, RequestOutput
from jaxinfer.sampling_params import SamplingParams

NEW_TOKENS = 12
LONG_PROMPT = 1018  # its output enters a third segment, from which on the order of a fold matters
SHORTEST_LIMIT = 256


class Entry(NamedTuple):
    place: str  # in words, for a report
    token: int
    logprobs: list[tuple[int, str, int | None]]  # each is an id, its logprob's bits and its rank
    is_output: bool = False


Result = list[Entry]  # of one request
Results = list[Result]


class Traffic(NamedTuple):
    prompts: list[list[int]]
    params: list[SamplingParams]
    names: Sequence[str] = ()  # of the last requests, which are not the built-in ones
    last_loras: Sequence[LoRARequest | None] = ()  # those before them have none

    @property
    def loras(self) -> list[LoRARequest | None]:
        return [*[None] * (len(self.prompts) - len(self.last_loras)), *self.last_loras]

    def only(self, indices: Iterable[int]) -> "Traffic":
        """These requests in this order, without their names."""
        chosen = [(self.prompts[i], self.params[i], self.loras[i]) for i in indices]
        prompts, params, loras = map(list, zip(*chosen, strict=True))
        return Traffic(prompts, params, last_loras=loras)

    def lengths(self) -> list[int]:
        """The most tokens that each request can come to."""
        return [len(ids) + (p.max_tokens or 0) for ids, p in zip(self.prompts, self.params, strict=True)]

    def built_in(self) -> "Traffic":
        return self.only(range(len(self.prompts) - len(self.names)))

    def without_the_long_one(self) -> "Traffic":
        return Traffic(self.prompts[1:], self.params[1:], self.names, self.loras[1:])

    def plus(self, named: "Traffic") -> "Traffic":
        names, loras = [*self.names, *named.names], self.loras + named.loras
        return Traffic(self.prompts + named.prompts, self.params + named.params, names, loras)


def make_traffic(vocab_size: int, max_length: int, logprobs: int) -> Traffic:
    """Greedy and sampled requests whose lengths sit at the edges of pages, key blocks and segments."""
    if max_length < SHORTEST_LIMIT:
        raise ValueError(
            f"verify needs a max_model_len of {SHORTEST_LIMIT} or more, not {max_length}. Raise it."
        )
    sampled = {"temperature": 0.8}
    penalised = {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": 0.1}
    plan: list[tuple[int, dict[str, Any]]] = [
        (min(LONG_PROMPT, max_length - NEW_TOKENS - 1), {}),
        (1, sampled),
        (15, sampled | {"top_p": 0.9} | penalised),
        (37, {"prompt_logprobs": logprobs}),
        (63, sampled | {"top_k": 40, "min_p": 0.01}),
        (150, {"logit_bias": {0: 2.5}, "min_tokens": 3}),
        (128, {"temperature": 1.0}),
    ]
    rng, common = random.Random(0), {"temperature": 0, "max_tokens": NEW_TOKENS, "logprobs": logprobs}
    return Traffic(
        [[rng.randrange(vocab_size) for _ in range(length)] for length, _ in plan],
        [SamplingParams(**common | options, seed=i, ignore_eos=True) for i, (_, options) in enumerate(plan)],
    )


def guessable_traffic(vocab_size: int, logprobs: int, new_tokens: int) -> Traffic:
    """Requests on which any drafter, with any model, is sometimes right and sometimes wrong."""
    rng = random.Random(2)
    few = rng.sample(range(vocab_size), min(3, vocab_size))
    plan: list[dict[str, Any]] = [
        # Among a few tokens, a lookup is often right.
        {"temperature": 0, "allowed_token_ids": few, "frequency_penalty": 2.0},
        {"temperature": 2.0, "allowed_token_ids": few, "presence_penalty": 0.5},
        # So is a model when the noise that it shares with the target decides.
        {"temperature": 2.0},
        {"temperature": 2.0, "repetition_penalty": 1.1},
    ]
    common: dict[str, Any] = {"max_tokens": new_tokens, "logprobs": logprobs, "ignore_eos": True}
    prompts = [rng.choices(few, k=20) for _ in plan]
    # Whatever the model, a lookup first guesses `other`, which is not allowed, and then `only`.
    only, other = few[0], few[-1]
    prompts.append([only, only, only, other, only, only, other, only, other])
    plan.append({"temperature": 0, "allowed_token_ids": [only], "max_tokens": 8})
    return Traffic(
        prompts,
        [SamplingParams(**common | options, seed=i) for i, options in enumerate(plan)],
        [f"guessable request {i}" for i in range(len(plan))],
    )


def bits(value: float) -> str:
    return struct.pack(">f", value).hex()


def results_of(outputs: Sequence[RequestOutput], last_names: Sequence[str] = ()) -> Results:
    def entries(
        name: str, kind: str, ids: list[int], logprobs: Sequence[dict[int, Logprob] | None] | None
    ) -> Result:
        return [
            Entry(
                f"{name}, {kind} token {i}",
                ids[i],
                [(token, bits(p.logprob), p.rank) for token, p in found.items()],
                is_output=kind == "output",
            )
            for i, found in enumerate(logprobs or [])
            if found
        ]

    def routing(name: str, experts: np.ndarray | None) -> Result:
        place = f"{name}, its experts' checksum"
        return [] if experts is None else [Entry(place, zlib.crc32(experts.data), [])]

    names = [*(f"request {i}" for i in range(len(outputs) - len(last_names))), *last_names]
    return [
        entries(name, "prompt", output.prompt_token_ids, output.prompt_logprobs)
        + entries(name, "output", output.outputs[0].token_ids, output.outputs[0].logprobs)
        + routing(name, output.outputs[0].routed_experts)
        for name, output in zip(names, outputs, strict=True)
    ]


def generated(result: Result) -> Result:
    """Without the entries for its prompt and its experts."""
    return [entry for entry in result if entry.is_output]


def first_difference(expected: Results, actual: Results) -> str | None:
    for wanted, found in zip(expected, actual, strict=True):
        for entry, other in zip(wanted, found, strict=False):
            if entry.token != other.token:
                return f"{entry.place}: id {entry.token} became {other.token}"
            for before, after in zip_longest(entry.logprobs, other.logprobs):
                if before != after:
                    return f"{entry.place}: (id, logprob bits, rank) {before} became {after}"
        if len(wanted) != len(found):
            place = max(wanted, found, key=len)[min(len(wanted), len(found))].place
            return f"{place}: {len(wanted)} tokens became {len(found)}"
    return None
