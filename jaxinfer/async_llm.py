"""The asyncio API, with vLLM's names and meanings."""

import asyncio
import os
import time
import uuid
from collections.abc import AsyncGenerator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Self

from jaxinfer.inputs import PromptType, parse_prompt
from jaxinfer.instance.async_streams import AsyncStream, AsyncStreams, EngineDeadError
from jaxinfer.instance.salts import split_salt
from jaxinfer.llm import LLM, Weights, instance_of
from jaxinfer.lora import Adapter, LoRARequest
from jaxinfer.options.engine import check_other_options
from jaxinfer.options.values import as_text, is_collection, refusal
from jaxinfer.outputs import RequestOutput
from jaxinfer.sampling_params import SamplingParams


class AsyncLLM:
    """Streams and aborts requests, with the bits that `LLM` gives. It takes the arguments of `LLM`."""

    def __init__(self, model: str | os.PathLike, **options: Any) -> None:
        self._start(LLM(model, **options))

    @classmethod
    def from_engine_args(cls, engine_args: Any) -> Self:
        return cls(**vars(engine_args))

    @classmethod
    def from_llm(cls, llm: LLM) -> Self:
        """Shares the engine of `llm`, which stays usable."""
        if not isinstance(llm, LLM):
            raise refusal("llm", "an LLM", llm)
        self = cls.__new__(cls)
        self._start(llm)
        return self

    def _start(self, llm: LLM) -> None:
        self._parts: tuple[LLM, AsyncStreams] | None = llm, AsyncStreams(instance_of(llm))
        # One thread keeps the requests in order, so unseeded ones get the same seeds in every run.
        self._tokenizing = ThreadPoolExecutor(1, "jaxinfer-intake")
        self._requests: dict[str, AsyncStream | None] = {}  # None until it is submitted
        self._aborted: set[str] = set()

    def _open_parts(self) -> tuple[LLM, AsyncStreams]:
        if self._parts is None:
            raise EngineDeadError("This AsyncLLM has been shut down. Make a new one.")
        return self._parts

    @property
    def llm(self) -> LLM:
        """The same engine's blocking API: `warm_up`, `fingerprint`, `stats`, `score` and so on."""
        return self._open_parts()[0]

    @property
    def _streams(self) -> AsyncStreams:
        return self._open_parts()[1]

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        **vllm_options: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields outputs as `sampling_params.output_kind` says. Closing the generator aborts the request."""
        arrived, loop, streams = time.monotonic(), asyncio.get_running_loop(), self._streams
        check_other_options(vllm_options, "prompt", "sampling_params", "request_id", "lora_request")
        if not isinstance(sampling_params, SamplingParams | None):
            raise refusal("sampling_params", "a SamplingParams", sampling_params)
        params = (sampling_params or streams.instance.description.default_sampling_params()).checked()
        name = uuid.uuid4().hex if request_id is None else as_text("request_id", request_id)
        if name in self._requests:
            raise ValueError(f"The request_id {name!r} is still running. Give each request its own.")

        def prepare(adapter: Adapter | None) -> AsyncStream:
            unsalted, salt = split_salt(prompt)
            parsed = parse_prompt("The prompt", unsalted)
            job = streams.instance.intake.generation(parsed, params, salt, adapter, check_grammar=False)
            return AsyncStream(streams, [job], name, loop)

        self._requests[name] = None
        try:
            adapter = await streams.instance.adapters.load_soon(lora_request)
            stream = await loop.run_in_executor(self._tokenizing, prepare, adapter)
            if name in self._aborted:  # the loop reports ended samples, and never runs them
                for sample in stream.jobs[0].samples:
                    sample.result.finish_reason = "abort"
            with self._streams.running(stream, arrived):
                self._requests[name] = stream
                if grammar := stream.jobs[0].asked.grammar:  # only now, so that those behind it need not wait
                    await grammar.check_soon()
                while not (output := (await stream.read())[0]).finished:
                    yield replace(output, lora_request=lora_request)
        finally:
            del self._requests[name]
            self._aborted.discard(name)
        # After the id is free, since a caller may well stop reading here.
        yield replace(output, lora_request=lora_request)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Frees the requests' pages. Each yields a last output, whose finish reason is "abort"."""
        names = request_id if is_collection(request_id) else [request_id]
        known = [name for given in names if (name := as_text("request_id", given)) in self._requests]
        self._aborted.update(known)
        streams = [self._requests[name] for name in known]
        if self._parts:
            await asyncio.shield(asyncio.wrap_future(self._streams.abort(filter(None, streams))))

    async def update_weights(self, source: Weights, partial: bool = False) -> None:
        """As in `LLM`, like the three below: running requests finish first, and the event loop goes on."""
        await asyncio.to_thread(self.llm.update_weights, source, partial)

    async def sleep(self, level: int = 1, *, keep_weights: bool = False) -> None:
        await asyncio.to_thread(self.llm.sleep, level, keep_weights=keep_weights)

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        await asyncio.to_thread(self.llm.wake_up, tags)

    async def reset_prefix_cache(self) -> bool:
        return await asyncio.to_thread(self.llm.reset_prefix_cache)

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        return await asyncio.to_thread(self.llm.add_lora, lora_request)

    async def remove_lora(self, lora_id: int) -> bool:
        return self.llm.remove_lora(lora_id)

    async def list_loras(self) -> set[int]:
        return self.llm.list_loras()

    async def is_sleeping(self) -> bool:
        return self.llm.is_sleeping()

    async def check_health(self) -> None:
        """Raises a RuntimeError once the engine is dead or shut down."""
        self._streams.check_alive()

    def shutdown(self) -> None:
        """Aborts every request, and lets go of the engine."""
        if self._parts:
            streams, self._parts = self._streams, None
            streams.abort().result()
            self._tokenizing.shutdown(wait=False)
