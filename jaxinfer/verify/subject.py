"""The engine under test, and the records of what was done to it."""

from dataclasses import replace
from typing import Any, NamedTuple

from jaxinfer.engine.stats import Stats
from jaxinfer.llm import LLM, instance_of
from jaxinfer.verify.traffic import Results, Traffic, first_difference, make_traffic, results_of


class Row(NamedTuple):
    disturbance: str
    occurred: bool | None  # None if this machine or model cannot have it, and then `evidence` says why
    evidence: str
    difference: str | None = None


class Trial(NamedTuple):
    results: Results
    stats: Stats  # of this trial alone
    fingerprint: str

    def difference(self, other: "Trial") -> str | None:
        if other.fingerprint != self.fingerprint:
            return f"the fingerprint {self.fingerprint} became {other.fingerprint}"
        return first_difference(self.results, other.results)


class Subject:
    """An engine whose scheduler can be given tighter limits, which needs no loading and no compiling."""

    def __init__(self, model: str, options: dict[str, Any]) -> None:
        self.llm = LLM(model, **options)
        self.instance = instance_of(self.llm)
        self.layout, self.config = self.instance.description.layout, self.instance.description.config
        self.vocab_size = self.config.vocab_size

    def traffic(self) -> Traffic:
        return make_traffic(self.vocab_size, self.layout.max_length, min(3, self.layout.max_logprobs))

    def restart(self, *, overlap: bool = True, **limits: Any) -> None:
        self.instance.restart(replace(self.layout.limits, **limits), overlap)

    def generate(self, traffic: Traffic) -> Trial:
        before = self.llm.stats
        results = results_of(self.llm.generate(*traffic, use_tqdm=False))
        counts = {name: value - getattr(before, name) for name, value in vars(self.llm.stats).items()}
        return Trial(results, Stats(**counts), self.llm.fingerprint)

    def run(self, traffic: Traffic, **settings: Any) -> Trial:
        self.restart(**settings)
        return self.generate(traffic)
