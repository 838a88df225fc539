"""jaxinfer as a model of lm-eval. Importing `jaxinfer.eval.model` registers it."""
