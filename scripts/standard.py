"""The standard workloads, for any engine. This imports none, so that each has the GPU to itself."""

import argparse
import json
import random
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer, models

SHAPES = {config.parent.name: config.parent for config in Path(__file__).parent.rglob("config.json")}
DEFAULT_SHAPE = "llama-3.1-8b"
DECODE_STEPS = 256
BATCHES = [(1, 1024), (16, 1024), (64, 1024), (256, 1024), (1, 32768)]
# Groups, the requests of each, the tokens that they share, and those that each adds.
ROLLOUTS, AGENTS = (16, 16, 2048, 8), (1, 64, 16384, 200)
BATCH_SIZES = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256]
_rng = random.Random(0)


class Engine(NamedTuple):
    params: Callable[..., Any]  # its SamplingParams class
    generate: Callable[[Sequence[list[int]], list[Any]], list[list[int]]]  # prompts and params to output ids


def add_shape_flag(parser: argparse.ArgumentParser) -> None:
    models = sorted(name for name in SHAPES if not name.startswith("eagle"))
    parser.add_argument(
        "--shape", choices=models, default=DEFAULT_SHAPE, help="of the model with random weights"
    )


def save_tokenizer(folder: str, vocab_size: int, **options: Any) -> None:
    """One word for each id. With a tokenizer, detokenising is timed too."""
    from transformers import PreTrainedTokenizerFast  # takes seconds

    words = Tokenizer(models.WordLevel({f"t{i}": i for i in range(vocab_size)}, unk_token="t0"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="t128001", **options).save_pretrained(folder)


def prompt(length: int, rng: random.Random = _rng) -> list[int]:
    """Fresh random ids, so that the prefix cache hits only where a workload shares a prefix on purpose."""
    return [rng.randrange(10000) for _ in range(length)]


def report(workload: str, **figures: float) -> None:
    print(json.dumps({"workload": workload} | {name: round(x, 2) for name, x in figures.items()}), flush=True)


def _params(engine: Engine, lengths: Sequence[int], **sampling: Any) -> list[Any]:
    return [engine.params(**{"temperature": 0} | sampling, ignore_eos=True, max_tokens=n) for n in lengths]


def seconds(engine: Engine, prompts: Sequence[list[int]], lengths: Sequence[int], **sampling: Any) -> float:
    params = _params(engine, lengths, **sampling)
    start = time.perf_counter()
    outputs = engine.generate(prompts, params)
    spent = time.perf_counter() - start
    # The peer leaves out a last token that is EOS.
    if any(len(output) < length - 1 for output, length in zip(outputs, lengths, strict=True)):
        raise RuntimeError("The engine stopped early, so its time means nothing.")
    return spent


def best_ms(engine: Engine, repeats: int, batch: int, context: int, length: int, **sampling: Any) -> float:
    runs = ([prompt(context) for _ in range(batch)] for _ in range(repeats))
    return 1e3 * min(seconds(engine, prompts, [length] * batch, **sampling) for prompts in runs)


def prefill_and_decode(
    engine: Engine, repeats: int, batch: int, context: int, **sampling: Any
) -> dict[str, float]:
    prefill, whole = (best_ms(engine, repeats, batch, context, n, **sampling) for n in (1, 1 + DECODE_STEPS))
    return {"prefill_ms": prefill, "decode_step_ms": (whole - prefill) / DECODE_STEPS}


def mixed(engine: Engine) -> dict[str, float]:
    sizes = random.Random(1)
    prompts = [prompt(sizes.randint(100, 1024)) for _ in range(256)]
    lengths = [sizes.randint(100, 1024) for _ in range(256)]
    return {"output_tokens_per_s": sum(lengths) / seconds(engine, prompts, lengths, temperature=0.6)}


def with_cached_prefixes(engine: Engine, groups: int, size: int, shared: int, own: int) -> list[list[int]]:
    """Groups of prompts. The engine has seen what each group shares."""
    prefixes = [prompt(shared) for _ in range(groups)]
    seconds(engine, prefixes, [1] * groups)
    return [prefix + prompt(own) for prefix in prefixes for _ in range(size)]


def sharing(engine: Engine, *sizes: int, length: int) -> dict[str, float]:
    prompts = with_cached_prefixes(engine, *sizes)
    lengths = [length] * len(prompts)
    return {"output_tokens_per_s": sum(lengths) / seconds(engine, prompts, lengths, temperature=1.0)}


def long_extends(engine: Engine) -> dict[str, float]:
    prompts = with_cached_prefixes(engine, groups=1, size=4, shared=16384, own=16384)
    return {"requests_per_s": 4 / seconds(engine, prompts, [50] * 4)}


WORKLOADS: dict[str, Callable[[Engine, int], dict[str, float]]] = {
    **{f"{n}x{context}": partial(prefill_and_decode, batch=n, context=context) for n, context in BATCHES},
    "mixed": lambda engine, _: mixed(engine),
    "rollouts": lambda engine, _: sharing(engine, *ROLLOUTS, length=256),
    "agents": lambda engine, _: sharing(engine, *AGENTS, length=128),
    "extends": lambda engine, _: long_extends(engine),
}


def add_workload_flags(parser: argparse.ArgumentParser) -> None:
    add_shape_flag(parser)
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, help="default: all, and the distinct answers"
    )
    parser.add_argument("--repeats", type=int, default=3, help="a batch's figure is the best of this many")


def report_workloads(engine: Engine, args: argparse.Namespace) -> None:
    for name in args.workloads or WORKLOADS:
        report(name, **WORKLOADS[name](engine, args.repeats))
    if not args.workloads:
        report_distinct_answers(engine)


def report_distinct_answers(engine: Engine) -> None:
    """Counts the greedy answers to one prompt in changing batches and, as a control, alone."""
    rng = random.Random(2)  # the batches do not depend on what ran before
    question = prompt(48, rng)  # less than a 64-token page, so no run reads another's cached KV

    def answer(batch: int) -> tuple[int, ...]:
        prompts = [prompt(rng.randint(8, 128), rng) for _ in range(batch - 1)]
        place = rng.randrange(batch)
        prompts.insert(place, question)
        return tuple(engine.generate(prompts, _params(engine, [64] * batch))[place])

    batched = [answer(batch) for batch in BATCH_SIZES]
    alone = [answer(1) for _ in range(4)]
    report(
        "distinct answers",
        runs=len(batched),
        answers=len(set(batched)),
        runs_alone=len(alone),
        answers_alone=len(set(alone)),
        different_tokens=len(set(batched[0])),  # a model stuck on one token would agree with itself anyway
    )
