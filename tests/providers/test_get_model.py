import pickle
import socket
import subprocess
import sys

import pytest

from streamflow.errors import ConfigError
from streamflow.llm.messages import AssistantMessage
from streamflow.llm.model import Listener, Reply, Request
from streamflow.llm.usage import Meter, Usage, current_meter
from streamflow.providers.factory import get_model
from streamflow.testing import MockProvider
from tests.providers.raw_server import STREAM_HEAD, chunked, endpoint, raw_server
from tests.wire.frames import ASK, DONE, delta, sse


class Mine:
    name = "mine"

    def __init__(self):
        self.events = []

    async def __aenter__(self):
        self.events.append("open")

    async def __aexit__(self, *exc_info):
        self.events.append("close")

    async def complete(self, request, listen=None):
        self.events.append("call")
        return Reply(AssistantMessage("ok"), usage=Usage(1, 2, 3))


async def test_a_model_can_be_pickled_before_and_after_use():
    async with MockProvider(respond=lambda request: "ok") as mock:
        model = get_model("qwen3:0.6b", base_url=mock.url)
        for _ in range(2):
            model = pickle.loads(pickle.dumps(model))
            reply = await model.generate("hi")
            assert (reply.text, reply.model, reply.raw["object"]) == ("ok", "qwen3:0.6b", "chat.completion")
    assert get_model(model) is model


async def test_a_users_own_model_is_entered_and_metered():
    mine, meter = Mine(), Meter()
    current_meter.set(meter)
    model = get_model(mine)
    assert (await model.generate("hi")).text == "ok"
    assert (model.name, mine.events, meter.usage.total_tokens) == ("mine", ["open", "call", "close"], 3)


async def test_a_partial_stream_is_discarded_and_a_stale_socket_costs_no_retry():
    bodies = iter([sse(delta(content="par"), delta(content="tial")), sse(delta("stop", content="whole")) + DONE])

    async def answer(request):
        return STREAM_HEAD + chunked(next(bodies)) + chunked(b"")

    class HangUpAsTheRetryLeaves(Listener):
        def sent(self, at):
            if (len(server.requests), server.connections) == (1, 1):
                server.requests[0].writer.write_eof()
                server.requests[0].writer.get_extra_info("socket").shutdown(socket.SHUT_RD)

    async with raw_server(answer) as server, get_model("m", base_url=server.url, max_retries=1) as model:
        assert (await model.complete(Request(ASK.messages, stream=True), HangUpAsTheRetryLeaves())).text == "whole"
        assert (model.load().retries, model.load().reconnects, server.connections) == (1, 1, 2)


def test_only_the_first_colon_ends_the_prefix():
    model = endpoint("openrouter:a/b:free")
    assert (model.name, model.vendor, model.codec.model) == ("openrouter:a/b:free", "openrouter", "a/b:free")


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ("gpt-4o", {}, "names no provider"),
        ("opnai:gpt-4o", {}, "did you mean openai:"),
        ("openai:", {}, "model's name"),
        ("openai:m", {"base_ur": "x"}, "base_url"),
        ("mock:echo", {"base_url": "http://localhost/v1"}, "this process"),
        (42, {}, "not 42"),
        (Mine, {}, "an object with"),
    ],
)
def test_mistakes(model, options, words):
    with pytest.raises(ConfigError, match=words):
        get_model(model, **options)


def test_a_model_is_set_up_once():
    with pytest.raises(ConfigError, match="already set up"):
        get_model(get_model("mock:echo"), timeout=1)


def test_making_a_model_does_not_load_the_http_client():
    code = "import sys, streamflow.providers.factory as f; f.get_model('openai:m'); print('aiohttp' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
