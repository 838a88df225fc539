"""The user's items, as requests that join the built-in ones."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from jaxinfer.batch.input_file import InputFile, Item
from jaxinfer.batch.tasks import Settings
from jaxinfer.verify.traffic import Traffic

if TYPE_CHECKING:
    from jaxinfer.instance.instance import Instance

# Each runs a dozen times, and all their logprobs stay in memory.
MAX_REQUESTS = 32
MAX_TOKENS = 2**16
DEFAULT_MAX_TOKENS = 16


class OwnPrompts:
    """Refuses at once what it can, and the rest when it meets the model."""

    def __init__(self, path: Path, format: str, chat: bool) -> None:
        source, self._path, self._chat = InputFile(path, format), path, chat
        if not source.count:
            raise ValueError(f"{path} has no items. Add some prompts, or leave --input out.")
        if source.count > MAX_REQUESTS:
            raise self._too_many(source.count, "items", MAX_REQUESTS)
        self._items = list(source)
        for item in self._items:
            if item.problem:
                raise self._bad(item, item.problem)

    def traffic(self, instance: Instance, logprobs: int) -> Traffic:
        """A request for each sample, with the seed that it has in a batch run, and at least `logprobs`."""
        settings = Settings({"max_tokens": DEFAULT_MAX_TOKENS}, self._chat, instance.description.options.seed)
        prompts: list[list[int]] = []
        params, names = [], []
        lines = [item.line for item in self._items]
        for index, item in enumerate(self._items):
            job = settings.task(instance, index, item).outcome
            if isinstance(job, str):
                raise self._bad(item, job)
            asked, room = job.asked.params, job.asked.room
            if len(prompts) + asked.n > MAX_REQUESTS:
                raise self._too_many(f"over {MAX_REQUESTS}", "samples, counting each of n", MAX_REQUESTS)
            # So that an engine with another max_model_len ends it at the same token.
            fixed = replace(asked, n=1, max_tokens=room, min_tokens=min(asked.min_tokens, room))
            fixed.logprobs = max(asked.logprobs or 0, logprobs)
            name = f"line {item.line} of {self._path}" + f", item {index}" * (lines.count(item.line) > 1)
            assert asked.seed is not None
            for sample in range(asked.n):
                prompts.append(job.prompt_ids())
                params.append(replace(fixed, seed=(asked.seed + sample) % 2**64))
                names.append(name + f", sample {sample}" * (asked.n > 1))
        traffic = Traffic(prompts, params, names)
        if (tokens := sum(traffic.lengths())) > MAX_TOKENS:
            raise self._too_many(tokens, "tokens in its prompts and max_tokens", MAX_TOKENS)
        return traffic

    def _bad(self, item: Item, cause: str) -> ValueError:
        return ValueError(f"Line {item.line} of {self._path}: {cause}")

    def _too_many(self, count: int | str, what: str, most: int) -> ValueError:
        return ValueError(
            f"{self._path} has {count} {what}, and verify takes {most}, since it runs each many times. "
            "Keep those that matter most, or run the whole file twice and compare the results with diff."
        )
