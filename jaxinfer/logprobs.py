"""The path from which vLLM's scripts import this name."""

from jaxinfer.outputs import Logprob

__all__ = ["Logprob"]
