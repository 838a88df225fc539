"""`LLM.generate` and `LLM.update_weights` over several replicas."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from jaxinfer.instance.adapter_files import read_contents
from jaxinfer.instance.calls import (
    LoRARequests,
    Params,
    Prompts,
    check_params,
    requests_for_each,
    warn_of_repeated_seeds,
)
from jaxinfer.instance.jobs import derive_seed
from jaxinfer.instance.salts import parse_salted_prompts
from jaxinfer.options.engine import EngineOptions
from jaxinfer.options.values import at_least
from jaxinfer.outputs import RequestOutput
from jaxinfer.replicas.adapters import SharedAdapters
from jaxinfer.replicas.pool import Pool
from jaxinfer.replicas.work import Pending, Piece

if TYPE_CHECKING:
    from jaxinfer.instance.instance import Instance


class Replicas:
    """It gives the outputs of one `LLM(model, **options)`. One thread at a time may use it."""

    def __init__(self, model: str | os.PathLike, *, data_parallel_size: int, **options: Any) -> None:
        count = at_least(1)("data_parallel_size", data_parallel_size)
        self._options = EngineOptions.parse(options)
        self._pool, self._submitted = Pool(model, self._options, count), 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the actors, which frees their GPUs."""
        self._pool.close()

    @property
    def fingerprint(self) -> str:
        return self._pool.fingerprint

    def generate(
        self, prompts: Prompts, sampling_params: Params = None, *, lora_request: LoRARequests = None
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. If any prompt is refused, the rest are aborted."""
        parsed, salts = parse_salted_prompts(prompts)
        params: Sequence[Any] = [None] * len(parsed)
        named = requests_for_each(lora_request, len(parsed))
        if sampling_params is not None:
            params = [given.checked() for given in check_params(sampling_params, len(parsed))]
            warn_of_repeated_seeds(zip(parsed, params, named, strict=True), stacklevel=2)
        labels = {x: (number, x.name) for number, x in enumerate(dict.fromkeys(named)) if x}
        contents = {label: read_contents(x, self._options.download_dir) for x, label in labels.items()}
        adapters = SharedAdapters.of(contents).shared(self._pool.share)
        rows = enumerate(zip(parsed, params, salts, (x and labels[x] for x in named), strict=True))
        pieces = (
            Piece(
                (index, prompt, own, salt, label),
                own.n if own else 1,
                prompt,
                adapters.digests.get(label),
                f"request {index}",
            )
            for index, (prompt, own, salt, label) in rows
        )
        with closing(self._pool.map(partial(_generation, self._submitted, adapters), pieces)) as finished:
            outputs = list(finished)
        for output, request in zip(outputs, named, strict=True):
            output.lora_request = request
        self._submitted += len(outputs)
        return outputs

    def update_weights(self, source: Any) -> None:
        """Copy in a checkpoint's weights, or all arrays by their Hugging Face names."""
        if not isinstance(source, str | os.PathLike):
            from jaxinfer.checkpoint.weight_sources import on_host

            source = on_host(source)
        elif os.path.exists(source):
            source = os.path.abspath(source)  # replicas stay in the folder that we were in at their start
        self._pool.update_weights(source)


def _generation(first_number: int, adapters: SharedAdapters, instance: Instance, payload: Any) -> Pending:
    """A replica counts only its own requests, so the number and the seed come from the driver's count."""
    index, prompt, params, salt, label = payload
    adapter = adapters.fitted(instance, label, label[1]) if label else None
    params, number = params or instance.description.default_sampling_params(), first_number + index
    if params.seed is None:
        params.seed = derive_seed(instance.description.options.seed, number)
    try:
        job = instance.intake.generation(prompt, params, salt, adapter)
    except ValueError as error:
        raise ValueError(f"Request {index}: {error}") from None
    return Pending(job, partial(replace, request_id=str(number)))
