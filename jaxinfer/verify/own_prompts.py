"""The user's items, as requests that join the built-in ones."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from jaxinfer.batch.input_file import InputFile, Item
from jaxinfer.batch.tasks import UNNAMED_LABEL, Settings
from jaxinfer.lora import LoRARequest
from jaxinfer.replicas.adapters import SharedAdapters
from jaxinfer.verify.traffic import Traffic

if TYPE_CHECKING:
    from jaxinfer.instance.instance import Instance

# Each runs a dozen times, and all their logprobs stay in memory.
MAX_REQUESTS = 32
MAX_TOKENS = 2**16
DEFAULT_MAX_TOKENS = 16
_NO_ADAPTERS = SharedAdapters()


class OwnPrompts:
    """Refuses at once what it can, and the rest when it meets the model."""

    def __init__(
        self,
        path: Path,
        format: str,
        chat: bool,
        adapters: SharedAdapters = _NO_ADAPTERS,
        lora: str | None = None,
    ) -> None:
        source, self._path = InputFile(path, format), path
        self._settings = Settings({"max_tokens": DEFAULT_MAX_TOKENS}, chat, 0, adapters=adapters, lora=lora)
        if not source.count:
            raise ValueError(f"{path} has no items. Add some prompts, or leave --input out.")
        if source.count > MAX_REQUESTS:
            raise self._too_many(source.count, "items", MAX_REQUESTS)
        self._items = list(source)
        for item in self._items:
            if item.problem:
                raise self._bad(item, item.problem)
        self._loras = list(map(self._lora, self._items))
        if adapters.digests and not any(self._loras):
            raise ValueError(
                f'No item of {path} has an adapter. Choose one with --lora NAME, or an item\'s "lora".'
            )

    def traffic(self, instance: Instance, logprobs: int) -> Traffic:
        """A request for each sample, with the seed that it has in a batch run, and at least `logprobs`."""
        settings = replace(self._settings, seed=instance.description.options.seed)
        prompts: list[list[int]] = []
        params, names, loras = [], [], []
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
                loras.append(self._loras[index])
        traffic = Traffic(prompts, params, names, loras)
        if (tokens := sum(traffic.lengths())) > MAX_TOKENS:
            raise self._too_many(tokens, "tokens in its prompts and max_tokens", MAX_TOKENS)
        return traffic

    def _lora(self, item: Item) -> LoRARequest | None:
        """With its contents, so that every engine and process gets the same."""
        adapters = self._settings.adapters
        try:
            name = self._settings.adapter_name(item.fields)
        except ValueError as error:
            raise self._bad(item, str(error)) from None
        if name is None:
            return None
        return LoRARequest(name or UNNAMED_LABEL, 1, adapter=adapters.contents[adapters.digests[name]])

    def _bad(self, item: Item, cause: str) -> ValueError:
        return ValueError(f"Line {item.line} of {self._path}: {cause}")

    def _too_many(self, count: int | str, what: str, most: int) -> ValueError:
        return ValueError(
            f"{self._path} has {count} {what}, and verify takes {most}, since it runs each many times. "
            "Keep those that matter most, or run the whole file twice and compare the results with diff."
        )
