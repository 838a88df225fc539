"""Batch-invariant ops for a decoder: arrays in, arrays out, with no notion of a model or a request."""
