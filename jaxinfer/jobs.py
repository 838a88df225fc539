"""A submitted prompt with its samples, and the outputs that they become."""

import functools
import hashlib
import operator
from collections.abc import Iterable
from dataclasses import dataclass

from jaxinfer.engine.request import Request
from jaxinfer.outputs import CompletionOutput, RequestOutput, ScoreOutput


def derive_seed(base: int, index: int) -> int:
    """The seed of the index-th unseeded request. With 53 bits it survives any JSON parser."""
    return int.from_bytes(hashlib.sha256(f"{base} {index}".encode()).digest()[:8]) >> 11


def _chosen_logprobs(request: Request) -> list[float]:
    tokens = request.token_ids[request.prompt_length :]
    return [entries[token].logprob for token, entries in zip(tokens, request.output_logprobs, strict=True)]


def total_logprob(logprobs: Iterable[float], start: float = 0.0) -> float:
    # Not sum(), whose rounding changed with Python 3.12.
    return functools.reduce(operator.add, logprobs, start)


@dataclass(eq=False)
class Job:
    prompt: str | None
    samples: list[Request]
    # Kept if the prompt came as ids, since making that list again delays a long prompt's output.
    prompt_ids: list[int] | None = None
    # Set on submission.
    number: int = 0
    fingerprint: str = ""

    @property
    def finished(self) -> bool:
        """Raises the error that ended the job, if one did."""
        for sample in self.samples:
            if sample.error:
                raise sample.error
            if not sample.done:
                return False
        return True

    def output(self) -> RequestOutput:
        first = self.samples[0]
        return RequestOutput(
            request_id=str(self.number),
            prompt=self.prompt,
            prompt_token_ids=self.prompt_ids or first.token_ids[: first.prompt_length].tolist(),
            prompt_logprobs=None if first.params.prompt_logprobs is None else [None, *first.prompt_logprobs],
            outputs=[self._completion(index, sample) for index, sample in enumerate(self.samples)],
            finished=True,
            num_cached_tokens=first.cached_tokens or 0,
            seed=first.seed,
            fingerprint=self.fingerprint,
        )

    def score(self) -> ScoreOutput:
        (request,) = self.samples
        return ScoreOutput(
            prompt_token_ids=request.token_ids[: request.prompt_length].tolist(),
            token_ids=request.token_ids[request.prompt_length :].tolist(),
            logprobs=request.scores,
            cumulative_logprob=total_logprob(request.scores),
            is_greedy=request.is_greedy,
            num_cached_tokens=request.cached_tokens or 0,
            fingerprint=self.fingerprint,
            finish_reason="error" if request.finish_reason == "error" else None,
        )

    def _completion(self, index: int, sample: Request) -> CompletionOutput:
        reported = sample.params.logprobs is not None
        return CompletionOutput(
            index=index,
            text=sample.detokenizer.text if sample.detokenizer else "",
            token_ids=sample.token_ids[sample.prompt_length :].tolist(),
            cumulative_logprob=total_logprob(_chosen_logprobs(sample)) if reported else None,
            logprobs=sample.output_logprobs if reported else None,
            finish_reason=sample.finish_reason,
            stop_reason=sample.stop_reason,
        )
