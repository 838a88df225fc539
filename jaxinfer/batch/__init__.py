"""Batch files: a file of prompts in, a record for each out, and the same bytes after any interruption."""
