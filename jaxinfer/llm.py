"""The offline API, with vLLM's names and meanings."""

import copy
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from tqdm import tqdm

from jaxinfer._values import as_int, is_collection, refusal
from jaxinfer.client import Client
from jaxinfer.config import EngineOptions, check_harmless
from jaxinfer.engine.stats import Stats
from jaxinfer.inputs import PromptType, parse_prompts
from jaxinfer.jobs import Job
from jaxinfer.kv_bundle import KVBundle
from jaxinfer.outputs import RequestOutput, ScoreOutput
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.weight_sources import checked_tensors

T = TypeVar("T")
Prompts = PromptType | Sequence[PromptType]
Params = SamplingParams | Sequence[SamplingParams] | None
Conversation = Sequence[Mapping[str, Any]]


class LLM:
    """A model that generates and scores text. Its methods may be called from several threads.

    `model` is a hub name, a Hugging Face folder or a converted folder. `options` are the fields of
    `jaxinfer.config.EngineOptions`, where None means the default.
    """

    def __init__(self, model: str | os.PathLike, **options: Any) -> None:
        self._client = Client(model, EngineOptions.parse(options))
        self._core, self._call = self._client.core, self._client.worker.call

    @property
    def fingerprint(self) -> str:
        """Under one fingerprint, a request's output depends on that request alone."""
        return self._call(lambda: self._core.fingerprint)

    @property
    def stats(self) -> Stats:
        """A snapshot of the counters."""
        return self._call(copy.deepcopy, self._core.stats)

    def generate(
        self,
        prompts: Prompts | None = None,
        sampling_params: Params = None,
        *,
        prompt_token_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        **vllm_options: Any,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. If any prompt is refused, none runs."""
        _check_extras(vllm_options, "prompts", "sampling_params", "prompt_token_ids", "use_tqdm")
        if (prompts is None) == (prompt_token_ids is None):
            raise ValueError("Give either prompts or prompt_token_ids, and not both.")
        parsed = parse_prompts(prompt_token_ids if prompts is None else prompts)
        jobs = _for_each(self._core.intake.generation, parsed, self._params(sampling_params, len(parsed)))
        _warn_of_repeated_seeds(jobs)
        return self._run(jobs, Job.output, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool | Callable[..., Any] = True,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **vllm_options: Any,
    ) -> list[RequestOutput]:
        """Like `generate`, for one conversation or a list of them."""
        _check_extras(vllm_options, "messages", "sampling_params", "chat_template", "tools", "use_tqdm")
        tokenizer = self._core.intake.require_tokenizer("chat")
        several = isinstance(messages, Sequence) and all(map(is_collection, messages)) and messages != ""
        conversations: Sequence[Any] = messages if several else [messages]

        def job(conversation: Conversation, params: SamplingParams) -> Job:
            prompt = tokenizer.render_chat(
                conversation,
                chat_template=chat_template,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                chat_template_kwargs=chat_template_kwargs,
            )
            return self._core.intake.generation(prompt, params, add_special_tokens=False)

        jobs = _for_each(job, conversations, self._params(sampling_params, len(conversations)))
        _warn_of_repeated_seeds(jobs)
        return self._run(jobs, Job.output, use_tqdm)

    def score(
        self,
        prompts: Prompts,
        continuations: Prompts,
        sampling_params: Params = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
    ) -> list[ScoreOutput]:
        """The logprobs that generating each continuation after its prompt gives, bit for bit.

        A single prompt is paired with every continuation.
        """
        starts, ends = parse_prompts(prompts), parse_prompts(continuations)
        if len(starts) == 1 and ends:
            starts *= len(ends)
        if len(starts) != len(ends):
            raise ValueError(
                f"Got {len(starts)} prompts and {len(ends)} continuations. Give one of each a pair."
            )
        jobs = _for_each(self._core.intake.scoring, starts, ends, self._params(sampling_params, len(ends)))
        return self._run(jobs, Job.score, use_tqdm)

    def export_kv(self, prompt: PromptType) -> KVBundle:
        """The KV of every position of one prompt, computed unless it is cached."""
        parsed = parse_prompts(prompt)
        if len(parsed) != 1:
            raise refusal("prompt", "one prompt with at least one token", prompt)
        return self._client.export_kv(parsed[0])

    def import_kv(self, bundle: KVBundle) -> int:
        """Check a bundle and put its whole pages in the prefix cache. Returns the tokens now cached."""
        return self._client.import_kv(bundle)

    def warm_up(self) -> None:
        """Compile every program now, so that no later request has to."""
        bar_format = "{l_bar}{bar}| {elapsed}"
        with tqdm(desc="Compiling", total=1.0, bar_format=bar_format, leave=False, disable=None) as bar:
            for done in self._client.worker.iterate(self._core.warm_up()):
                bar.update(done - bar.n)

    def update_weights(self, source: str | os.PathLike | Mapping[Any, Any]) -> None:
        """Copy in the weights of a checkpoint, or of a mapping from Hugging Face names to arrays."""
        tensors = self._call(checked_tensors, source, self._core.config)
        for _ in self._client.worker.iterate(self._core.check_weights(tensors)):
            pass
        swap = self._client.worker.start(self._core.update_weights, tensors)
        try:
            swap.result()
        except KeyboardInterrupt as interrupt:
            if not swap.cancel():  # stopping half way would leave a mixture of two models
                swap.result()
                interrupt.add_note("The swap had begun, so it was finished: the new weights are serving.")
            raise

    def sleep(self, level: int = 1) -> None:
        """Release the KV pool. At level 2, also move the weights to host memory."""
        if as_int("level", level) not in (1, 2):
            raise refusal("level", "1 (the KV pool) or 2 (the weights too)", level)
        self._call(self._core.sleep, level == 2)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Undo `sleep`. With `tags=["weights"]`, the KV pool waits for a second call."""
        if tags is not None and (
            not is_collection(tags) or any(t not in ("weights", "kv_cache") for t in tags)
        ):
            raise refusal("tags", 'a list of "weights" and "kv_cache"', tags)
        self._call(self._core.wake_up, tags is None or "kv_cache" in tags)

    def reset_prefix_cache(self) -> bool:
        self._call(self._core.reset_prefix_cache)
        return True

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers loads it."""
        return self._core.intake.require_tokenizer("get_tokenizer").hf

    def get_default_sampling_params(self) -> SamplingParams:
        """What `sampling_params=None` means: the checkpoint's generation defaults."""
        return self._core.default_sampling_params()

    def _params(self, given: Params, count: int) -> Sequence[SamplingParams]:
        if given is None or isinstance(given, SamplingParams):
            return [given or self.get_default_sampling_params()] * count
        if not isinstance(given, Sequence) or not all(isinstance(item, SamplingParams) for item in given):
            raise refusal("sampling_params", "a SamplingParams or a list of them", given)
        if len(given) != count:
            raise ValueError(
                f"Got {count} prompts and {len(given)} sampling_params. Give one, or one for each."
            )
        return given

    def _run(
        self, jobs: list[Job], result: Callable[[Job], T], use_tqdm: bool | Callable[..., Any]
    ) -> list[T]:
        with self._client.running(jobs):
            finished = self._client.finish(jobs)
            if use_tqdm:
                bar = use_tqdm if callable(use_tqdm) else tqdm
                finished = bar(finished, total=len(jobs), desc="Processed prompts")
            return [result(job) for job in finished]


def _check_extras(options: Mapping[str, Any], *own: str) -> None:
    for name, value in options.items():
        check_harmless(name, value, list(own))


def _for_each(make: Callable[..., Job], *columns: Sequence[Any]) -> list[Job]:
    jobs: list[Job] = []
    try:
        for row in zip(*columns, strict=True):
            jobs.append(make(*row))
    except ValueError as error:
        raise ValueError(f"Request {len(jobs)}: {error}" if len(columns[0]) > 1 else str(error)) from None
    return jobs


def _warn_of_repeated_seeds(jobs: Sequence[Job]) -> None:
    firsts = [job.samples[0] for job in jobs]
    seeded = [
        (first.params.seed, first.token_ids.tobytes())
        for first in firsts
        if first.params.seed is not None and first.params.temperature
    ]
    if len(set(seeded)) < len(seeded):
        warnings.warn(
            "This call repeats a sampled prompt with the same seed, which makes its samples identical. "
            "For different ones, use n, different seeds, or no seed.",
            stacklevel=3,
        )
