"""The OpenAI-compatible server, and a proxy for disaggregated prefill."""
