"""Prompts from the files that people have, from standard input and from Python.

`reader` finds the files and runs the whole: `source` and `remote` give their bytes, `formats` picks the `*_rows`
module that splits them into rows, and `rows` makes a `Prompt` of each, from its `fields`. To add a format, see
`formats`.
"""

from streamflow.jobs.inputs.options import InputOptions
from streamflow.jobs.inputs.reader import InputFiles, PromptReader, PromptSource, read_prompts
from streamflow.jobs.inputs.rows import to_prompt

__all__ = ["InputFiles", "InputOptions", "PromptReader", "PromptSource", "read_prompts", "to_prompt"]
