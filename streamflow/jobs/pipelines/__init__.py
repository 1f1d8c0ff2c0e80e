"""Pipelines: what is done with one row of the input."""
