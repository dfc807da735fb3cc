"""The default model: a single-level dense detector."""
