"""Prompts from the files that people have, from standard input and from Python."""

from streamflow.jobs.inputs.options import InputOptions
from streamflow.jobs.inputs.reader import PromptReader, PromptSource, read_prompts
from streamflow.jobs.inputs.rows import to_prompt

__all__ = ["InputOptions", "PromptReader", "PromptSource", "read_prompts", "to_prompt"]
