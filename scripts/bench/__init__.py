"""The benchmarks, each of which has a `main` that takes its parser."""
