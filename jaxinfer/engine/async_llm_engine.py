"""The path from which vLLM's scripts import this name."""

from jaxinfer.async_llm import AsyncLLM as AsyncLLMEngine

__all__ = ["AsyncLLMEngine"]
