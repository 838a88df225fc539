"""The standard workloads, for any engine. This imports none, so that each has the GPU to itself."""

import json
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

SHAPE = Path(__file__).with_name("llama-3.1-8b")
DECODE_STEPS = 256
BATCHES = [(1, 1024), (16, 1024), (64, 1024), (256, 1024), (1, 32768)]
BATCH_SIZES = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256]
_rng = random.Random(0)


class Engine(NamedTuple):
    params: Callable[..., Any]  # its SamplingParams class
    generate: Callable[[Sequence[list[int]], list[Any]], list[list[int]]]  # prompts and params to output ids


def save_tokenizer(folder: str, vocab_size: int, **options: Any) -> None:
    """One word for each id. With a tokenizer, detokenising is timed too."""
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


def report_speed(engine: Engine, repeats: int) -> None:
    for batch, context in BATCHES:
        report(f"{batch} x {context}", **prefill_and_decode(engine, repeats, batch, context))

    sizes = random.Random(1)
    prompts = [prompt(sizes.randint(100, 1024)) for _ in range(256)]
    lengths = [sizes.randint(100, 1024) for _ in range(256)]
    report("mixed", output_tokens_per_s=sum(lengths) / seconds(engine, prompts, lengths, temperature=0.6))

    prefix = prompt(16384)
    seconds(engine, [prefix], [1])
    prompts = [prefix + prompt(16384) for _ in range(4)]
    report("shared prefix", requests_per_s=4 / seconds(engine, prompts, [50] * 4))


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
