"""Requests with grammars, and a check of their outputs that does not rely on the masks."""

import random
import re

from jaxinfer.sampling_params import SamplingParams, StructuredOutputsParams
from jaxinfer.verify.subject import Subject, Trial
from jaxinfer.verify.traffic import Traffic, generated

_SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "n": {"enum": [1, 22, 333]}},
    "required": ["ok", "n"],
    "additionalProperties": False,
}
# Each constraint, with the same as a regex. Every output ends within 40 tokens, and the first repeats itself.
_CONSTRAINTS = [
    (StructuredOutputsParams(regex="([ab],){16}"), "([ab],){16}"),
    (StructuredOutputsParams(regex="[a-z ]{12,24}[0-9]{8}"), "[a-z ]{12,24}[0-9]{8}"),
    (
        StructuredOutputsParams(json=_SCHEMA, disable_any_whitespace=True),
        '{"ok":(true|false),"n":(1|22|333)}',
    ),
    (StructuredOutputsParams(choice=["it holds here", "it fails here"]), "it (holds|fails) here"),
]


def constrained_traffic(subject: Subject) -> Traffic:
    rng = random.Random(3)
    return Traffic(
        [[rng.randrange(subject.vocab_size) for _ in range(20 + i)] for i in range(len(_CONSTRAINTS))],
        [
            SamplingParams(
                structured_outputs=constraint,
                temperature=i % 2,
                seed=i,
                max_tokens=40,
                logprobs=subject.logprobs,
            )
            for i, (constraint, _) in enumerate(_CONSTRAINTS)
        ],
        [f"constrained request {i}" for i in range(len(_CONSTRAINTS))],
    )


def why_no_grammars(subject: Subject) -> str | None:
    if subject.instance.description.tokenizer is None:
        return "it takes a tokenizer"
    try:
        for params in constrained_traffic(subject).params:
            subject.instance.intake.check_grammar(params)
    except ValueError as error:  # no EOS, or a vocabulary that cannot spell them
        return str(error)
    return None


def first_invalid(subject: Subject, trial: Trial) -> str | None:
    tokenizer = subject.instance.description.require_tokenizer("A grammar")
    for index, ((_, pattern), result) in enumerate(zip(_CONSTRAINTS, trial.results, strict=True)):
        text = b"".join(tokenizer.token_bytes(entry.token) for entry in generated(result)[:-1])
        if not re.fullmatch(pattern.encode(), text):
            return f"constrained request {index}: {text!r} breaks its grammar"
    return None
