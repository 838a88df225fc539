"""A submitted prompt with its samples, each of which is one of the engine's requests."""

import hashlib
from dataclasses import dataclass

from jaxinfer.engine.request import Asked, Request


def derive_seed(base: int, index: int) -> int:
    """The seed of the index-th unseeded request. With 53 bits it survives any JSON parser."""
    return int.from_bytes(hashlib.sha256(f"{base} {index}".encode()).digest()[:8]) >> 11


@dataclass(eq=False)
class Job:
    samples: list[Request]
    prompt: str | list[int]  # as it was given
    # Set on submission.
    number: int = 0
    fingerprint: str = ""

    @property
    def asked(self) -> Asked:
        return self.samples[0].asked

    @property
    def text(self) -> str | None:
        return self.prompt if isinstance(self.prompt, str) else None

    def prompt_ids(self) -> list[int]:
        """The list that was given, if one was: making it again would delay a long prompt's output."""
        if isinstance(self.prompt, str):
            return self.samples[0].token_ids[: self.asked.prompt_length].tolist()
        return self.prompt


class Scoring(Job):
    """A job whose one sample is given its output."""
