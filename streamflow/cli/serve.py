"""`streamflow serve`."""

import asyncio
import os
from typing import Annotated

from msgspec.structs import asdict

from streamflow.cli.command import command
from streamflow.cli.models import ModelChoice, chosen_model
from streamflow.cli.process import on_interrupt, prepare_for_load
from streamflow.cli.tools import ToolOptions, open_tools
from streamflow.errors import ConfigError
from streamflow.llm.options import EndpointOptions
from streamflow.options import Options, about
from streamflow.server.mock.options import Port


class ServerOptions(Options, frozen=True, kw_only=True):
    host: Annotated[str, about("The address to listen on. Any but loopback needs --require-key-env.")] = "127.0.0.1"
    port: Port = 8000
    require_key_env: Annotated[str | None, about("The variable that holds the key that clients must send.")] = None


@command
async def serve(
    *, model: ModelChoice, server: ServerOptions, tools: ToolOptions, conversation: EndpointOptions
) -> None:
    """Serve a model and its tools as an OpenAI-compatible API until Ctrl-C. Its URL is the first line of stdout.

    Example: streamflow serve --model anthropic:claude-sonnet-4-5 --tools tools.py --port 8000
    """
    from streamflow.server.app import create_app, serving

    key = None
    if server.require_key_env is not None and not (key := os.environ.get(server.require_key_env)):
        raise ConfigError("the variable that --require-key-env names is not set; put the clients' key in it")
    async with open_tools(tools) as offered:
        app = create_app(chosen_model(model), tools=offered, require_key=key, **asdict(conversation))
        async with serving(app, server.host, server.port) as url:
            prepare_for_load()
            interrupted = asyncio.Event()
            with on_interrupt(interrupted.set):
                print(url, flush=True)
                await interrupted.wait()
