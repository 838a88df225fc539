"""LLM inference where a request's output depends on that request alone, bit for bit."""
