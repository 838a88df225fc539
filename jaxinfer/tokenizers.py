"""The path from which vLLM's scripts import this name."""

from jaxinfer.checkpoint.tokenizer_files import get_tokenizer

__all__ = ["get_tokenizer"]
