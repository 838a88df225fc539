"""From the arguments of a call that takes many prompts to one job for each."""

from __future__ import annotations

import warnings
from array import array
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from jaxinfer.inputs import PromptType, parse_prompts
from jaxinfer.instance.jobs import Job
from jaxinfer.lora import LoRARequest
from jaxinfer.options.values import refusal
from jaxinfer.sampling_params import SamplingParams

if TYPE_CHECKING:
    from jaxinfer.instance.instance import Instance

Prompts = PromptType | Sequence[PromptType]
Params = SamplingParams | Sequence[SamplingParams] | None
LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None


def params_for_each(instance: Instance, given: Params, count: int) -> Sequence[SamplingParams]:
    return check_params(instance.description.default_sampling_params() if given is None else given, count)


def check_params(given: SamplingParams | Sequence[SamplingParams], count: int) -> Sequence[SamplingParams]:
    """One for each of `count` prompts."""
    if isinstance(given, SamplingParams):
        return [given] * count
    if not isinstance(given, Sequence) or not all(isinstance(item, SamplingParams) for item in given):
        raise refusal("sampling_params", "a SamplingParams or a list of them", given)
    if len(given) != count:
        raise ValueError(f"Got {count} prompts and {len(given)} sampling_params. Give one, or one for each.")
    return given


def requests_for_each(given: LoRARequests, count: int) -> Sequence[LoRARequest | None]:
    if isinstance(given, LoRARequest | None):
        return [given] * count
    if not isinstance(given, list | tuple) or not all(isinstance(x, LoRARequest | None) for x in given):
        raise refusal("lora_request", "a LoRARequest, or a list with one or None for each prompt", given)
    if len(given) != count:
        raise ValueError(f"Got {count} prompts and {len(given)} lora_request. Give one, or one for each.")
    return given


def warn_of_repeated_seeds(
    requests: Iterable[tuple[str | Sequence[int], SamplingParams, Hashable]], stacklevel: int
) -> None:
    """Each request is a prompt, its params, and what tells its adapter from the others."""
    seeded = [
        (prompt.tobytes() if isinstance(prompt, array) else repr(prompt), params.seed, adapter)
        for prompt, params, adapter in requests
        if params.seed is not None and params.temperature
    ]
    if len(set(seeded)) < len(seeded):
        warnings.warn(
            "This call repeats a sampled prompt with the same seed, which makes its samples identical. "
            "For different ones, use n, different seeds, or no seed.",
            stacklevel=stacklevel + 1,
        )


def for_each(make: Callable[..., Job], *columns: Sequence[Any]) -> list[Job]:
    jobs: list[Job] = []
    try:
        for row in zip(*columns, strict=True):
            jobs.append(make(*row))
    except ValueError as error:
        raise ValueError(f"Request {len(jobs)}: {error}" if len(columns[0]) > 1 else str(error)) from None
    return jobs


def scoring_jobs(
    instance: Instance, prompts: Prompts, continuations: Prompts, params: Params, lora: LoRARequests = None
) -> list[Job]:
    """A single prompt is paired with every continuation."""
    starts, ends = parse_prompts(prompts), parse_prompts(continuations)
    if len(starts) == 1 and ends:
        starts *= len(ends)
    if len(starts) != len(ends):
        raise ValueError(f"Got {len(starts)} prompts and {len(ends)} continuations. Give one of each a pair.")
    each = params_for_each(instance, params, len(ends))
    adapters = instance.adapters.load_each(requests_for_each(lora, len(ends)))
    return for_each(instance.intake.scoring, starts, ends, each, adapters)
