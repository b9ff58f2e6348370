"""The parts of the transformers patch: one file for each kind of module."""
