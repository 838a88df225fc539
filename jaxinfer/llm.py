"""The offline API, with vLLM's names and meanings."""

import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, Self, overload

from tqdm import tqdm

from jaxinfer.engine.stats import Stats
from jaxinfer.inputs import PromptType, parse_prompts
from jaxinfer.instance.calls import (
    LoRARequests,
    Params,
    Prompts,
    for_each,
    params_for_each,
    requests_for_each,
    scoring_jobs,
    warn_of_repeated_seeds,
)
from jaxinfer.instance.instance import Instance
from jaxinfer.instance.jobs import Job
from jaxinfer.instance.salts import parse_salted_prompts
from jaxinfer.instance.stream import BlockingStream
from jaxinfer.kv_bundle import KVBundle
from jaxinfer.lora import Adapter, LoRARequest
from jaxinfer.options.engine import EngineOptions, check_other_options
from jaxinfer.options.values import as_bool, as_int, is_collection, refusal
from jaxinfer.outputs import RequestOutput, ScoreOutput
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.system.progress import waiting
from jaxinfer.text.replies.chat import Chat
from jaxinfer.text.replies.form import ReplyForm
from jaxinfer.text.replies.parser import parse_replies
from jaxinfer.training import LoRAPolicy, Policy

Weights = str | os.PathLike | Mapping[Any, Any] | Iterable[tuple[str, Any]]
Conversation = Sequence[Mapping[str, Any]]


class LLM:
    """A model that generates and scores text. Its methods may be called from several threads.

    `model` is a hub name, a Hugging Face folder or a converted folder. `options` are the fields of
    `jaxinfer.options.engine.EngineOptions`, where None means the default.
    """

    def __init__(self, model: str | os.PathLike, **options: Any) -> None:
        self._instance = Instance(model, EngineOptions.parse(options))
        self._model, self._intake = self._instance.description, self._instance.intake
        self._adapters = self._instance.adapters

    @classmethod
    def from_engine_args(cls, engine_args: Any) -> Self:
        return cls(**vars(engine_args))

    @property
    def fingerprint(self) -> str:
        """Under one fingerprint, a request's output depends on that request alone."""
        return self._instance.worker.call(lambda: self._instance.fingerprint)  # after any update under way

    @property
    def fingerprint_parts(self) -> dict[str, Any]:
        """What the fingerprint is a hash of, as plain JSON values."""
        return self._instance.worker.call(self._instance.stored_parts)

    @property
    def stats(self) -> Stats:
        """A snapshot of the counters."""
        return self._instance.stats()

    def generate(
        self,
        prompts: Prompts | None = None,
        sampling_params: Params = None,
        *,
        prompt_token_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: LoRARequests = None,
        **vllm_options: Any,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. If any prompt is refused, none runs."""
        check_other_options(
            vllm_options, "prompts", "sampling_params", "prompt_token_ids", "use_tqdm", "lora_request"
        )
        if (prompts is None) == (prompt_token_ids is None):
            raise ValueError("Give either prompts or prompt_token_ids, and not both.")
        given = prompt_token_ids if prompts is None else prompts
        parsed, salts = parse_salted_prompts(given)
        params = params_for_each(self._instance, sampling_params, len(parsed))
        named = requests_for_each(lora_request, len(parsed))
        jobs = for_each(self._intake.generation, parsed, params, salts, self._adapters.load_each(named))
        return self._generate(jobs, named, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: LoRARequests = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
        **vllm_options: Any,
    ) -> list[RequestOutput]:
        """Like `generate`, for one conversation or a list of them. It also parses tool calls and thoughts."""
        check_other_options(
            vllm_options, "messages", "sampling_params", "chat_template", "tools", "use_tqdm", "lora_request"
        )
        tokenizer = self._model.require_tokenizer("chat")
        several = isinstance(messages, Sequence) and all(map(is_collection, messages)) and messages != ""
        conversations: Sequence[Any] = messages if several else [messages]
        chat = Chat(
            tokenizer,
            chat_template=chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            variables=chat_template_kwargs,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            tool_call_parser=tool_call_parser,
            reasoning_parser=reasoning_parser,
        )
        forms: list[ReplyForm] = []

        def job(conversation: Conversation, params: SamplingParams, adapter: Adapter | None) -> Job:
            prompt = chat.render(conversation, params.structured_outputs)
            forms.append(form := chat.reply_form(conversation, prompt))
            with form.naming_faults("structured_outputs" if params.structured_outputs else None):
                return self._intake.generation(
                    prompt, form.constrain(params), adapter=adapter, add_special_tokens=False
                )

        each = params_for_each(self._instance, sampling_params, len(conversations))
        named = requests_for_each(lora_request, len(conversations))
        jobs = for_each(job, conversations, each, self._adapters.load_each(named))
        outputs = self._generate(jobs, named, use_tqdm)
        for output, form, ran in zip(outputs, forms, jobs, strict=True):
            output.structured_outputs = ran.asked.params.structured_outputs
            if (form.has_parts or reasoning_parser) and ran.asked.params.detokenize:
                parse_replies(output, form, tokenizer, ran.asked.params)
        return outputs

    def score(
        self,
        prompts: Prompts,
        continuations: Prompts,
        sampling_params: Params = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: LoRARequests = None,
    ) -> list[ScoreOutput]:
        """The logprobs that generating each continuation after its prompt gives, bit for bit.

        A single prompt is paired with every continuation.
        """
        jobs = scoring_jobs(self._instance, prompts, continuations, sampling_params, lora_request)
        return self._run(jobs, use_tqdm)

    @overload
    def policy(self, lora: None = None) -> Policy: ...
    @overload
    def policy(self, lora: Any) -> LoRAPolicy: ...
    def policy(self, lora: Any = None) -> Policy:
        """The model as a differentiable function of its weights, which gives the bits of `score`.

        With `lora`, which is PEFT's settings or a `LoRARequest` to go on from, the weights are an adapter's.
        """
        return Policy(self._instance) if lora is None else LoRAPolicy(self._instance, lora)

    def export_kv(self, prompt: PromptType, *, lora_request: LoRARequest | None = None) -> KVBundle:
        """The KV of every position of one prompt, computed unless it is cached."""
        parsed = parse_prompts(prompt)
        if len(parsed) != 1:
            raise refusal("prompt", "one prompt with at least one token", prompt)
        export = self._intake.export(parsed[0], adapter=self._adapters.load(lora_request))
        self._run([export], use_tqdm=False)
        return export.bundle()

    def import_kv(self, bundle: KVBundle) -> int:
        """Check a bundle and put its whole pages in the prefix cache. Returns the tokens now cached."""
        if not isinstance(bundle, KVBundle):
            raise refusal("bundle", "a KVBundle, from export_kv or KVBundle.load", bundle)
        return self._instance.import_kv(bundle)

    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Read and check an adapter now. Its id then means these contents, whatever happens to its files."""
        self._adapters.add(lora_request)
        return True

    def remove_lora(self, lora_id: int) -> bool:
        """Undo `add_lora`. Requests under way keep the adapter. False if no such id was added."""
        return self._adapters.remove(lora_id)

    def list_loras(self) -> set[int]:
        """The ids that were added."""
        return self._adapters.ids()

    def warm_up(self) -> None:
        """Compile every program now, so that no later request has to."""
        self._instance.warm_up()

    def update_weights(self, source: Weights, partial: bool = False) -> None:
        """Copy in a checkpoint's weights, or arrays by their Hugging Face names: all, unless `partial`."""
        self._instance.update_weights(source, as_bool("partial", partial))

    def sleep(self, level: int = 1, *, keep_weights: bool = False) -> None:
        """Release the KV pool and, unless `keep_weights`, move the weights to host memory."""
        if as_int("level", level) not in (1, 2):
            raise refusal("level", "1 or 2", level)
        if as_bool("keep_weights", keep_weights) and level == 2:
            raise ValueError("Level 2 takes the weights off the device. Use level 1 with keep_weights=True.")
        with waiting("Going to sleep"):
            self._instance.sleep(keep_weights)

    def is_sleeping(self) -> bool:
        """Whether the KV pool has yet to be woken."""
        return self._instance.is_sleeping()

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Undo `sleep`. With `tags=["weights"]`, the KV pool waits for a second call."""
        if tags is not None and (
            not is_collection(tags) or any(t not in ("weights", "kv_cache") for t in tags)
        ):
            raise refusal("tags", 'a list of "weights" and "kv_cache"', tags)
        with waiting("Waking up"):
            self._instance.wake_up(pool=tags is None or "kv_cache" in tags)

    def reset_prefix_cache(self) -> bool:
        self._instance.reset_prefix_cache()
        return True

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers loads it."""
        return self._model.require_tokenizer("get_tokenizer").hf

    def get_default_sampling_params(self) -> SamplingParams:
        """What `sampling_params=None` means: the checkpoint's generation defaults."""
        return self._model.default_sampling_params()

    def _generate(
        self, jobs: Sequence[Job], named: Sequence[LoRARequest | None], use_tqdm: bool | Callable[..., Any]
    ) -> list[RequestOutput]:
        firsts = (job.samples[0] for job in jobs)
        asked = ((x.token_ids, x.asked.params, x.asked.namespace.adapter) for x in firsts)
        warn_of_repeated_seeds(asked, stacklevel=3)
        outputs = self._run(jobs, use_tqdm)
        for output, request in zip(outputs, named, strict=True):
            output.lora_request = request
        return outputs

    def _run(self, jobs: Sequence[Job], use_tqdm: bool | Callable[..., Any]) -> list[Any]:
        stream = BlockingStream(jobs)

        def showing_speed() -> Generator[tuple[int, Any]]:
            """It lies inside the bar, so that the last speed is set before the bar closes."""
            with self._instance.showing_progress(finished):
                yield from stream

        with self._instance.running(stream), closing(showing_speed()) as shown:
            finished: Any = stream
            if use_tqdm:
                bar = use_tqdm if callable(use_tqdm) else tqdm
                finished = bar(shown, total=len(jobs), desc="Processed prompts")
            outputs = dict(iter(finished))
        return [outputs[place] for place in range(len(jobs))]


def instance_of(llm: LLM) -> Instance:
    """For the commands that are built on an `LLM`. It is not public."""
    return llm._instance
