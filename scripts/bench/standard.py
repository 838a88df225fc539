"""Run the standard workloads through the public API."""

from argparse import ArgumentParser
from functools import partial

from jaxinfer import LLM
from scripts import workloads
from scripts.command import report
from scripts.llms import add_model_flags, as_subject, load
from scripts.workloads import best_ms, prefill_and_decode, prompt, timed


def features(llm: LLM, repeats: int) -> None:
    subject = as_subject(llm)
    sampled = partial(prefill_and_decode, subject, repeats, 64, 1024, temperature=0.8)
    report("64 x 1024, temperature", **sampled())
    penalties = {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.2}
    report("64 x 1024, temperature, top-p and penalties", **sampled(top_p=0.9, **penalties))
    report("1 x 32768, prompt logprobs", prefill_ms=best_ms(subject, repeats, 1, 32768, 1, prompt_logprobs=1))
    score, texts = partial(llm.score, use_tqdm=False), (prompt(32768) for _ in range(repeats))
    report("1 x 32768, score", prefill_ms=1e3 * min(timed(score, ids[:1], ids[1:])[1] for ids in texts))


def main(parser: ArgumentParser) -> None:
    add_model_flags(parser)
    workloads.add_flags(parser)
    parser.add_argument("--features", action="store_true", help="also time sampling options and scoring")
    args = parser.parse_args()
    llm = load(args)
    llm.warm_up()
    workloads.run(as_subject(llm), args)
    if args.features:
        features(llm, args.repeats)
