"""Loads the model under test in jaxinfer, and reaches inside it where a benchmark must."""

import json
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar
from unittest import mock

from jaxinfer import LLM, SamplingParams
from jaxinfer.engine.engine import Engine
from jaxinfer.engine.stats import Stats
from jaxinfer.llm import instance_of
from jaxinfer.models.schemes import MADE_ON_LOADING
from jaxinfer.runtime import assembly
from jaxinfer.runtime.layout import Layout, plan_layout, smallest_fit
from scripts.command import add_shape_flag
from scripts.workloads import Subject, save_tokenizer

T = TypeVar("T")

# Formats that only a checkpoint has. Dummy weights follow its quantization_config.
STORED_FORMATS = {
    "fp8-blocks": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128},
    "gptq-desc-act": {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True},
}


def add_model_flags(parser: ArgumentParser) -> None:
    add_shape_flag(parser)
    parser.add_argument("--model", help="a real model, in place of a shape")
    parser.add_argument("--quantization", choices=[*MADE_ON_LOADING, *STORED_FORMATS])
    add_options_flag(parser)


def add_options_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--options", type=json.loads, default={}, help="the engine's, as JSON")


def load(args: Namespace, **options: Any) -> LLM:
    """The model that the flags describe. They override `options`."""
    stored = STORED_FORMATS.get(args.quantization)
    if stored and args.model:
        raise SystemExit(f"--quantization {args.quantization} is for a shape. A model says its own format.")
    options |= {"quantization": None if stored else args.quantization} | args.options
    if stored:
        options["hf_overrides"] = {"quantization_config": stored} | (options.get("hf_overrides") or {})
    if args.model:
        return LLM(args.model, **options)
    if options.get("skip_tokenizer_init"):
        return LLM(args.shape, load_format="dummy", **options)
    with tempfile.TemporaryDirectory() as folder:
        save_tokenizer(folder, args.shape)
        return LLM(args.shape, load_format="dummy", tokenizer=folder, **options)


def load_with_buckets(
    args: Namespace, batches: Sequence[int], prefills: Sequence[int] = (), /, **options: Any
) -> LLM:
    """It has only the buckets of these steps and its largest prefill's, so it compiles sooner."""

    def plan(*inputs: Any) -> Layout:
        layout = plan_layout(*inputs)
        decodes = tuple(sorted({smallest_fit(layout.decode_buckets, batch) for batch in batches}))
        largest = layout.prefill_buckets[-1]
        chunks = tuple(sorted({min(rows, largest) for rows in (*prefills, largest)}))
        return replace(layout, decode_buckets=decodes, sample_buckets=decodes, prefill_buckets=chunks)

    with mock.patch.object(assembly, "plan_layout", plan):
        return load(args, max_num_seqs=max(batches), **options)


def load_for_batches(args: Namespace, batches: Sequence[int], length: int, **options: Any) -> LLM:
    """Ready for requests that share nothing. Its pool just holds them, whatever else takes memory."""
    sizes = {"block_size": 64, "num_gpu_blocks_override": max(batches) * (length // 64 + 2)}
    llm = load_with_buckets(
        args, batches, max_model_len=length, disable_cascade_attn=True, **sizes, **options
    )
    compile_and_try(llm)
    return llm


def compile_and_try(llm: LLM) -> None:
    """Every program that plain requests need."""
    runner = instance_of(llm).runner

    def work() -> None:
        list(runner.compile_programs(plain=True))
        list(runner.try_programs(plain=True))

    instance_of(llm).worker.call(work)


def as_subject(llm: LLM) -> Subject:
    return Subject(
        SamplingParams,
        lambda *args: [output.outputs[0].token_ids for output in llm.generate(*args, use_tqdm=False)],
    )


def without_compiling(llm: LLM, run: Callable[[], T]) -> tuple[T, Stats, Stats]:
    """Repeats `run` until nothing compiles during it. Returns its result, and the stats before and after."""
    while True:
        before, result, after = llm.stats, run(), llm.stats
        if after.compilations == before.compilations:
            return result, before, after


class Drafting:
    """Turns speculation on and off in one loaded model. Call it only while no request runs."""

    def __init__(self, llm: LLM) -> None:
        self._instance = instance_of(llm)
        self._drafter, self._policy = self._instance.runner.drafter, self._instance.loop._speculation

    def new_engine(self, mode: str, **limits: Any) -> Engine:
        """It has nothing cached, and drafts never ("plain"), "always", or where that pays ("adaptive")."""
        assert self._policy
        policy = {"plain": None, "always": replace(self._policy, costs=None), "adaptive": self._policy}[mode]
        tighter = replace(self._instance.description.layout.limits, **limits)
        return Engine(self._instance.runner, tighter, self._instance.loop.stats, policy)

    def use(self, mode: str, engine: Engine) -> None:
        self._instance.loop.engine = engine
        self._instance.runner.drafter = None if mode == "plain" else self._drafter


def finish_last_step(llm: LLM) -> None:
    """With drafts, a step may be launched past the last token, and the idle loop does not wait for it."""
    instance = instance_of(llm)
    instance.worker.call(instance.loop.engine.step)
