import copy

import pytest

from streamflow.llm.messages import AssistantMessage, Opaque, SystemMessage, TextPart, UserMessage
from streamflow.llm.model import ProviderTool, Request, ToolSpec
from streamflow.wire.anthropic import MessagesCodec
from streamflow.wire.chat import ChatCodec
from streamflow.wire.dialect import Dialect
from tests.wire.frames import ASK, sent

TOOLS = (ToolSpec("f", "", {}), ProviderTool({"type": "web_search"}))
TALK = [SystemMessage("s"), UserMessage("1"), AssistantMessage("2"), UserMessage((TextPart("3"), TextPart("4")))]


@pytest.fixture(params=["anthropic", "openrouter"])
def new_codec(request):
    kind = MessagesCodec if request.param == "anthropic" else ChatCodec
    return lambda **dialect: kind("anthropic/claude-x", Dialect(vendor=request.param, **dialect))


def marked(value):
    """The text or the type of everything that carries a marker."""
    if isinstance(value, dict):
        own = {value.get("text") or value["type"]} if "cache_control" in value and "model" not in value else set()
        return own | marked(list(value.values()))
    return set().union(*map(marked, value)) if isinstance(value, list) else set()


def test_a_conversation_that_will_continue_is_marked_on_copies(new_codec):
    request = Request(TALK, TOOLS, will_continue=True)
    before = copy.deepcopy(request)
    assert marked(sent(new_codec(), request)) == {"web_search", "s", "4"}
    assert request == before


def test_a_prefix_is_marked_only_once_it_repeats(new_codec):
    codec = new_codec()
    assert marked(sent(codec, Request(TALK, TOOLS))) == set()
    assert marked(sent(codec, Request(TALK[:2], TOOLS))) == {"web_search", "s"}
    assert marked(sent(codec, Request([SystemMessage("new"), TALK[1]], TOOLS))) == {"web_search"}
    assert marked([sent(codec, ASK), sent(codec, ASK)]) == set()


def test_the_users_settings_win(new_codec):
    own = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    assert marked(sent(new_codec(cache=False), Request(TALK, TOOLS, will_continue=True))) == set()
    assert marked(sent(new_codec(), Request(TALK, TOOLS, parameters=own, will_continue=True))) == set()
    assert marked(sent(new_codec(), Request(TALK, (ProviderTool({"type": "t", **own}),), will_continue=True))) == {"t"}


def test_other_models_get_no_markers():
    codec = ChatCodec("openai/gpt-5", Dialect(vendor="openrouter"))
    assert marked(sent(codec, Request(TALK, TOOLS, will_continue=True))) == set()


def test_thinking_is_never_marked_and_saved_blocks_stay_clean():
    blocks = [{"type": "text", "text": "a"}, {"type": "thinking", "thinking": "", "signature": "s"}]
    paused = Request([AssistantMessage("a", opaque=Opaque("messages", blocks))], will_continue=True)
    assert marked(sent(MessagesCodec("m"), paused)) == {"a"}
    assert marked(blocks) == set()


@pytest.mark.parametrize("kind", [ChatCodec, MessagesCodec])
def test_each_request_is_sent_with_its_own_tools(kind):
    codec = kind("m")
    first, second = (Request([UserMessage("hi")], (ToolSpec(name, "", {}),)) for name in ("first", "second"))
    for request in (first, first, second, first):
        assert codec.encode(request).count(request.tools[0].name.encode()) == 1
