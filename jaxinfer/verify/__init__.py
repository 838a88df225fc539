"""Proves the contract on the user's own model and machine: `python -m jaxinfer.verify --model M`."""
