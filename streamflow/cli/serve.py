"""`streamflow serve`."""

import asyncio
import logging
import os
from contextlib import ExitStack
from typing import Annotated

from msgspec import Meta
from msgspec.structs import asdict

from streamflow.cli.command import command
from streamflow.cli.display import DONE, STOPPED
from streamflow.cli.models import ModelChoice, ToolOptions, chosen_model, open_tools
from streamflow.cli.process import on_interrupt, prepare_for_load
from streamflow.errors import ConfigError
from streamflow.llm.options import EndpointOptions
from streamflow.options import Options, about
from streamflow.server.mock.options import Port
from streamflow.terminal import say


class ServerOptions(Options, frozen=True, kw_only=True):
    host: Annotated[str, about("The address to listen on. Any but loopback needs --require-key-env.")] = "127.0.0.1"
    port: Port = 8000
    require_key_env: Annotated[str | None, about("The variable that holds the key that clients must send.")] = None
    grace: Annotated[float, Meta(ge=0), about("Seconds that answers may take to finish after a signal.")] = 25.0
    access_log: Annotated[bool, about("Write a line for each request to stderr.")] = False


@command
async def serve(*, model: ModelChoice, server: ServerOptions, tools: ToolOptions, conversation: EndpointOptions) -> int:
    """Serve a model and its tools as an OpenAI-compatible API until Ctrl-C. Its URL is the first line of stdout.

    Example: streamflow serve --model anthropic:claude-sonnet-4-5 --tools tools.py --port 8000
    """
    from streamflow.server.app import SERVICE, create_app, serving
    from streamflow.server.service import access_log

    key = None
    if server.require_key_env is not None and not (key := os.environ.get(server.require_key_env)):
        raise ConfigError("the variable that --require-key-env names is not set; put the clients' key in it")
    if server.access_log:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        access_log.addHandler(handler)
        access_log.setLevel(logging.INFO)
    async with open_tools(tools) as offered:
        app = create_app(chosen_model(model), tools=offered, require_key=key, **asdict(conversation))
        service, interrupted = app[SERVICE], asyncio.Event()
        with ExitStack() as until_stopped:  # a second signal must be heard while the server drains
            async with serving(app, server.host, server.port, grace=server.grace) as url:
                prepare_for_load()
                until_stopped.enter_context(on_interrupt(interrupted.set, service.cut_short))
                print(url, flush=True)
                await interrupted.wait()
    if service.answers_cut:
        say(f"Stopped with answers unfinished: {service.answers_cut:,}. A longer --grace gives them more time.")
        return STOPPED
    return DONE
