"""The tools for tuning, each of which has a `main` that takes its parser."""
