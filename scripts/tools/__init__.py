"""Checks and generators for maintainers. Each file's docstring says how to run it."""
