"""The standard workloads, for any engine. This imports none, so that each has the GPU to itself."""

import gc
import json
import random
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from scripts.command import positive, report

T = TypeVar("T")
DECODE_STEPS = 256
BATCHES = [(1, 1024), (16, 1024), (64, 1024), (256, 1024), (1, 32768)]
# Groups, the requests of each, the tokens that they share, and those that each adds.
ROLLOUTS, AGENTS = (16, 16, 2048, 8), (1, 64, 16384, 200)
BATCH_SIZES = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256]
_rng = random.Random(0)


class Subject(NamedTuple):
    """The engine under test."""

    params: Callable[..., Any]  # its SamplingParams class
    generate: Callable[[Sequence[list[int]], list[Any]], list[list[int]]]  # prompts and params to output ids


def save_tokenizer(folder: str, shape: Path, **options: Any) -> None:
    """One word for each id. With a tokenizer, detokenising is timed too."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast  # takes seconds

    vocab_size = json.loads((shape / "config.json").read_bytes())["vocab_size"]
    words = Tokenizer(models.WordLevel({f"t{i}": i for i in range(vocab_size)}, unk_token="t0"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="t128001", **options).save_pretrained(folder)


def prompt(length: int, rng: random.Random = _rng) -> list[int]:
    """Fresh random ids, so that the prefix cache hits only where a workload shares a prefix on purpose."""
    return [rng.randrange(10000) for _ in range(length)]


def timed(work: Callable[..., T], *args: Any, **options: Any) -> tuple[T, float]:
    start = time.perf_counter()
    return work(*args, **options), time.perf_counter() - start


def _params(subject: Subject, lengths: Sequence[int], **sampling: Any) -> list[Any]:
    return [subject.params(**{"temperature": 0} | sampling, ignore_eos=True, max_tokens=n) for n in lengths]


def seconds(subject: Subject, prompts: Sequence[list[int]], lengths: Sequence[int], **sampling: Any) -> float:
    outputs, spent = timed(subject.generate, prompts, _params(subject, lengths, **sampling))
    # The peer leaves out a last token that is EOS.
    if any(len(output) < length - 1 for output, length in zip(outputs, lengths, strict=True)):
        raise RuntimeError("The engine stopped early, so its time means nothing.")
    return spent


def best_ms(subject: Subject, repeats: int, batch: int, context: int, length: int, **sampling: Any) -> float:
    runs = ([prompt(context) for _ in range(batch)] for _ in range(repeats))
    return 1e3 * min(seconds(subject, prompts, [length] * batch, **sampling) for prompts in runs)


def prefill_and_decode(
    subject: Subject, repeats: int, batch: int, context: int, **sampling: Any
) -> dict[str, float]:
    prefill, whole = (best_ms(subject, repeats, batch, context, n, **sampling) for n in (1, 1 + DECODE_STEPS))
    return {"prefill_ms": prefill, "decode_step_ms": (whole - prefill) / DECODE_STEPS}


def full_decode(
    subject: Subject, repeats: int, batch: int, context: int, steps: int
) -> tuple[float, list[list[int]]]:
    """The milliseconds of a step, and the sequences that the steps were fed.

    The prompts are cached first, so that all requests begin together and every step has them all.
    Tokens are sampled, since a random model's greedy ones may fall into one loop.
    """
    prompts = [prompt(context) for _ in range(batch)]
    seconds(subject, prompts, [1] * batch, temperature=1.0)
    first = min(seconds(subject, prompts, [1] * batch, temperature=1.0) for _ in range(repeats))
    params = _params(subject, [1 + steps] * batch, temperature=1.0)
    outputs, whole = min(
        (timed(subject.generate, prompts, params) for _ in range(repeats)), key=itemgetter(1)
    )
    if min(map(len, outputs)) < steps:
        raise RuntimeError("The engine stopped early, so its time means nothing.")
    return 1e3 * (whole - first) / steps, [
        ids + new[:steps] for ids, new in zip(prompts, outputs, strict=True)
    ]


def decode_times(subject: Subject, args: Namespace, batches: Sequence[int]) -> dict[str, float]:
    """Milliseconds by name, at the sizes that `add_step_flags` asks for."""
    return {
        f"decode {n}x{args.context}": full_decode(subject, args.repeats, n, args.context, args.steps)[0]
        for n in batches
    }


def step_times(subject: Subject, args: Namespace, batches: Sequence[int]) -> dict[str, float]:
    """`decode_times`, and a prefill's."""
    decodes = decode_times(subject, args, batches)
    prefill = best_ms(subject, args.repeats, args.prompts, args.context, 1, temperature=1.0)
    return decodes | {f"prefill {args.prompts}x{args.context}": prefill}


def mixed_requests(count: int, shortest: int, longest: int) -> tuple[list[list[int]], list[int]]:
    """Prompts, and the lengths of their outputs."""
    size = partial(random.Random(1).randint, shortest, longest)
    return [prompt(size()) for _ in range(count)], [size() for _ in range(count)]


def mixed(subject: Subject) -> dict[str, float]:
    prompts, lengths = mixed_requests(256, 100, 1024)
    return {"output_tokens_per_s": sum(lengths) / seconds(subject, prompts, lengths, temperature=0.6)}


def with_cached_prefixes(subject: Subject, groups: int, size: int, shared: int, own: int) -> list[list[int]]:
    """Groups of prompts. The engine has seen what each group shares."""
    prefixes = [prompt(shared) for _ in range(groups)]
    seconds(subject, prefixes, [1] * groups)
    return [prefix + prompt(own) for prefix in prefixes for _ in range(size)]


def sharing(subject: Subject, *sizes: int, length: int) -> dict[str, float]:
    prompts = with_cached_prefixes(subject, *sizes)
    lengths = [length] * len(prompts)
    return {"output_tokens_per_s": sum(lengths) / seconds(subject, prompts, lengths, temperature=1.0)}


def long_extends(subject: Subject) -> dict[str, float]:
    prompts = with_cached_prefixes(subject, groups=1, size=4, shared=16384, own=16384)
    return {"requests_per_s": 4 / seconds(subject, prompts, [50] * 4)}


def distinct_answers(subject: Subject) -> dict[str, float]:
    """Counts the greedy answers to one prompt in changing batches and, as a control, alone."""
    rng = random.Random(2)  # the batches do not depend on what ran before
    question = prompt(48, rng)  # less than a 64-token page, so no run reads another's cached KV

    def answer(batch: int) -> tuple[int, ...]:
        prompts = [prompt(rng.randint(8, 128), rng) for _ in range(batch - 1)]
        place = rng.randrange(batch)
        prompts.insert(place, question)
        return tuple(subject.generate(prompts, _params(subject, [64] * batch))[place])

    batched = [answer(batch) for batch in BATCH_SIZES]
    alone = [answer(1) for _ in range(4)]
    counts = {"runs": len(batched), "answers": len(set(batched)), "answers_alone": len(set(alone))}
    # A model stuck on one token would agree with itself anyway.
    return {**counts, "runs_alone": len(alone), "different_tokens": len(set(batched[0]))}


WORKLOADS: dict[str, Callable[[Subject, int], dict[str, float]]] = {
    **{f"{n}x{context}": partial(prefill_and_decode, batch=n, context=context) for n, context in BATCHES},
    "mixed": lambda subject, _: mixed(subject),
    "rollouts": lambda subject, _: sharing(subject, *ROLLOUTS, length=256),
    "agents": lambda subject, _: sharing(subject, *AGENTS, length=128),
    "extends": lambda subject, _: long_extends(subject),
    "answers": lambda subject, _: distinct_answers(subject),
}


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="default: all")
    add("--repeats", type=positive, default=3, help="a batch's figure is the best of this many")


def batch_size(word: str) -> tuple[int, int]:
    batch, context = map(positive, word.split("x"))
    return batch, context


def add_step_flags(parser: ArgumentParser) -> None:
    for flag, default, text in [
        ("--prompts", 16, "requests in the prefill"),
        ("--context", 1024, "tokens in a prompt"),
        ("--steps", 64, "decode steps in a call"),
        ("--repeats", 2, "each figure is the best of this many"),
    ]:
        parser.add_argument(flag, type=positive, default=default, help=f"{text} (default: %(default)s)")


def add_expert_flags(parser: ArgumentParser) -> None:
    add, decodes = parser.add_argument, [(1, 1024), (16, 1024), (64, 1024), (10, 2048)]
    add(
        "--decodes",
        type=batch_size,
        nargs="+",
        default=decodes,
        metavar="NxTOKENS",
        help="requests and prompts",
    )
    add("--prefill", type=batch_size, default="16x1024", metavar="NxTOKENS", help="the same")
    add("--steps", type=positive, default=DECODE_STEPS, help="decode steps in a call")
    add("--repeats", type=positive, default=2, help="a figure is the best of this many")


def run(subject: Subject, args: Namespace) -> None:
    gc.freeze()  # or one workload, by chance, pays 0.2 s for a collection of all that start-up left
    for name in args.workloads:
        report(name, **WORKLOADS[name](subject, args.repeats))
