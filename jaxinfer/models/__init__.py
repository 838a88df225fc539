"""Model configurations and their Flax NNX modules."""
