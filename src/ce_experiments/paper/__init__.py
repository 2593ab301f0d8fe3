"""The adaptation paper's experiments, rerun on generated airports."""
