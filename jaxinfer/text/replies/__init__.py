"""Tool calls and thoughts in a model's reply: how they are written, constrained and read."""
