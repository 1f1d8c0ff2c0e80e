"""Reading a source to its end."""

from streamflow.jobs.inputs import InputOptions, read_prompts


async def read(source, **options):
    return [prompt async for prompt in read_prompts(source, InputOptions.parse(options))]


async def read_file(folder, name, content, **options):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return await read(path, **options)


def asked(prompts):
    """Each prompt's first turn, or None for a failed row."""
    return [None if prompt.error else prompt.turns[0] for prompt in prompts]
