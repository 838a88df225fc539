"""A submitted prompt with its samples, and the outputs that they become."""

import hashlib
from dataclasses import dataclass

from jaxinfer.engine.request import Request, TokenReport
from jaxinfer.outputs import CompletionOutput, Logprob, RequestOutput, ScoreOutput
from jaxinfer.text.tokenizer import Tokenizer


def derive_seed(base: int, index: int) -> int:
    """The seed of the index-th unseeded request. With 53 bits it survives any JSON parser."""
    return int.from_bytes(hashlib.sha256(f"{base} {index}".encode()).digest()[:8]) >> 11


def _running_sum(reports: list[TokenReport]) -> float:
    # Not sum(), whose rounding changed with Python 3.12.
    total = 0.0
    for report in reports:
        total += report.value
    return total


@dataclass(eq=False)
class Job:
    prompt: str | None
    samples: list[Request]
    tokenizer: Tokenizer | None  # None if no text is wanted
    # Set on submission.
    number: int = 0
    fingerprint: str = ""

    @property
    def finished(self) -> bool:
        """Raises the error that ended the job, if one did."""
        for sample in self.samples:
            if sample.error:
                raise sample.error
            if not sample.finish_reason:
                return False
        return True

    def output(self) -> RequestOutput:
        first = self.samples[0]
        prompt_logprobs = None
        if first.params.prompt_logprobs is not None:
            prompt_logprobs = [None, *self._logprobs(first, 1, first.prompt_reports)]
        return RequestOutput(
            request_id=str(self.number),
            prompt=self.prompt,
            prompt_token_ids=first.token_ids[: first.prompt_length].tolist(),
            prompt_logprobs=prompt_logprobs,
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
            logprobs=[report.value for report in request.output_reports],
            cumulative_logprob=_running_sum(request.output_reports),
            is_greedy=request.is_greedy,
            num_cached_tokens=request.cached_tokens or 0,
            fingerprint=self.fingerprint,
        )

    def _completion(self, index: int, sample: Request) -> CompletionOutput:
        reported = sample.params.logprobs is not None
        return CompletionOutput(
            index=index,
            text=sample.detokenizer.text if sample.detokenizer else "",
            token_ids=sample.token_ids[sample.prompt_length :].tolist(),
            cumulative_logprob=_running_sum(sample.output_reports) if reported else None,
            logprobs=self._logprobs(sample, sample.prompt_length, sample.output_reports)
            if reported
            else None,
            finish_reason=sample.finish_reason,
            stop_reason=sample.stop_reason,
        )

    def _logprobs(self, sample: Request, start: int, reports: list[TokenReport]) -> list[dict[int, Logprob]]:
        ids, tokenizer, entries = sample.token_ids.tolist(), self.tokenizer, []
        for position, (value, rank, top_ids, top_values) in enumerate(reports, start):
            before = ids[max(0, position - 3) : position]
            ranked = {ids[position]: (value, rank)}
            ranked.update(zip(top_ids, zip(top_values, range(1, len(top_ids) + 1), strict=True), strict=True))
            entries.append(
                {
                    token: Logprob(*found, tokenizer.token_text(token, before) if tokenizer else None)
                    for token, found in ranked.items()
                }
            )
        return entries
