"""The offline tool that turns a Hugging Face checkpoint into an Orbax one: `python -m convert`."""
