"""Requests, the scheduler, the page pool and the prefix cache: plain Python, no JAX."""
