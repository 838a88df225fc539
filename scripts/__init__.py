"""Benchmarks and tools for tuning. Run them from the repository's root."""
