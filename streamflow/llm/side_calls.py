"""What `model.generate` does when it has tools, a schema or the loop's options: one run, in a context of its own."""

import secrets
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import astuple, replace

from streamflow.errors import ConfigError
from streamflow.flow import CancelToken
from streamflow.llm.config import LoopConfig
from streamflow.llm.context import RunContext
from streamflow.llm.loop import run_loop
from streamflow.llm.messages import Message, text_of
from streamflow.llm.model import Generation, ManagedModel
from streamflow.llm.options import LoopOptions
from streamflow.llm.resource import logger


async def generate_in_loop(
    model: ManagedModel, messages: Sequence[Message], tools: Iterable[Any], output_schema: Any, options: LoopOptions
) -> Generation[Any]:
    """Answer `messages` as a job would, repairs included. The model must be open."""
    config = LoopConfig(options, tools=tools, output_schema=output_schema)
    if config.needs_approver:
        raise ConfigError("a tool needs approval, which generate cannot ask for: use a ChatSession with an approver")
    prompt = text_of(messages[-1].content)
    context = RunContext(None, secrets.token_hex(8), prompt, {}, list(messages), model, CancelToken(), logger)
    result = await run_loop(context, config, ())
    assert result.reply is not None
    reply = replace(result.reply, usage=result.usage, provider_calls=result.provider_calls)
    return Generation(*astuple(reply), messages=result.messages, output=result.output, instance=result.instance)
