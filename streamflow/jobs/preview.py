"""A dry run: everything that can be checked or estimated with nothing sent."""

from collections.abc import Iterable
from contextlib import aclosing
from typing import Any, Unpack

import msgspec
from msgspec import Struct

from streamflow.atomic import StrPath
from streamflow.jobs.inputs import PromptSource, read_prompts
from streamflow.jobs.inputs.options import InputOptions
from streamflow.jobs.pipelines.base import Pipeline
from streamflow.jobs.prompt import InputError, Prompt
from streamflow.jobs.run import opened_job
from streamflow.jobs.validators import Validator
from streamflow.keywords import RunJobKeywords
from streamflow.llm.messages import UserMessage
from streamflow.llm.model import Request
from streamflow.llm.tokens import estimate_message, estimate_request
from streamflow.llm.usage import Usage
from streamflow.masking import mask_all
from streamflow.providers.metering import unpriced
from streamflow.providers.prices import BATCH_SHARE
from streamflow.providers.retrying_model import RetryingModel

_BAD_LINES_SHOWN = 10


class Preview(Struct):
    """Estimates count one request a turn, for the whole job, whatever a journal may hold already.

    Completion tokens, and the part of the cost that they make, are the most that the output cap allows; with no cap
    they are None, and the cost is that of the prompts alone.
    """

    rows: int = 0
    bad_rows: int = 0
    problems: list[str] = []
    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int | None = None
    cost_usd: float | None = None
    first_request: Any = None


async def preview_job(
    prompts: PromptSource,
    output: StrPath,
    pipeline: Pipeline,
    *,
    validators: Iterable[Validator] = (),
    **options: Unpack[RunJobKeywords],
) -> Preview:
    """Read the whole input and raise what `run_job` would raise before its first request. It leaves nothing behind."""
    given: dict[str, Any] = {**options}
    reader = read_prompts(prompts, InputOptions.take(given))
    pipeline.config.compile()
    inputs = [reader.path] if reader.path else []
    async with opened_job(output, pipeline, given, validators, inputs, dry_run=True) as job:
        samples, (first, step) = job.options.samples, job.options.stride
        if not job.options.ray:  # there it is for the workers to open
            async with job.environment:
                pass
    price = pipeline.model.price if isinstance(pipeline.model, RetryingModel) else None
    preview, start, capped = Preview(), 0, True
    budgeted = job.options.budget is not None and pipeline.model is not None
    if budgeted and price is None:
        raise unpriced(pipeline.description["model"])
    async with aclosing(aiter(reader)) as read:
        async for prompt in read:
            rows = len(range(start + (first - start) % step, start + samples, step))
            start += samples
            preview.rows += rows
            if prompt.error is not None:
                preview.bad_rows += rows
                if len(preview.problems) < _BAD_LINES_SHOWN:
                    preview.problems.append(str(prompt.error))
            elif rows:
                config = pipeline.config.for_row(prompt.tools, prompt.parameters)
                request = config.first_request(prompt.opening, prompt.turns)
                cap: Any = config.parameters.get("max_tokens") or config.parameters.get("max_completion_tokens")
                capped &= bool(cap)
                if budgeted and price is not None:
                    price.worst(request)  # refuses what has no bound
                preview.first_request = preview.first_request or _shown(pipeline, request)
                for usage in _estimate(prompt, request, cap):
                    preview.requests += rows
                    preview.prompt_tokens += rows * (usage.prompt_tokens or 0)
                    preview.completion_tokens = (preview.completion_tokens or 0) + rows * (cap or 0)
                    if price is not None:
                        preview.cost_usd = (preview.cost_usd or 0.0) + rows * (price.cost(usage) or 0.0)
    if not start:
        raise InputError("the input has no prompts")
    if job.options.batch_api and preview.cost_usd is not None:
        preview.cost_usd *= BATCH_SHARE
    preview.completion_tokens = preview.completion_tokens if capped else None
    return preview


def _estimate(prompt: Prompt, request: Request, cap: int | None) -> list[Usage]:
    sizes = [estimate_request(request)]
    for turn in prompt.turns[1:]:
        sizes.append(sizes[-1] + (cap or 0) + estimate_message(UserMessage(turn)))
    return [Usage(size, cap or 0) for size in sizes]


def _shown(pipeline: Pipeline, request: Request) -> Any:
    return mask_all(msgspec.to_builtins(request) if pipeline.model is None else pipeline.model.preview(request))
