"""MCP tools, against real servers made with the official SDK."""

import asyncio
import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from streamflow import ChatPipeline, ChatSession, ConfigError, StreamflowError, ToolResult, run_job
from streamflow.chat import ApprovalNeededError, open_mcp
from streamflow.errors import Disposition
from streamflow.testing import ScriptedModel, call

SERVER = str(Path(__file__).with_name("mcp_server.py"))
STDIO = {"command": sys.executable, "args": [SERVER]}


def servers(**entries):
    return {"mcpServers": entries}


def named(tools):
    return {each.name: each for each in tools}


@contextmanager
def http_server(kind):
    with subprocess.Popen([sys.executable, SERVER, kind], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}/{'sse' if kind == 'sse' else 'mcp'}", process
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("{", "must be JSON like"),
        ('{"servers": {}}', "mcpServers"),
        ('{"mcpServers": {"a": {}}}', "server 'a' needs either"),
        ('{"mcpServers": {"a": {"command": "x", "args": "y"}}}', "server 'a'.*args"),
        ('{"mcpServers": {"a": {"url": "${STREAMFLOW_UNSET}"}}}', "STREAMFLOW_UNSET is not set"),
        ('{"mcpServers": {"a": {"command": "x", "aproval": "always"}}}', "'aproval'; did you mean 'approval'"),
        ('{"mcpServers": {"a": {"command": "x", "Approval": "always"}}}', "did you mean 'approval'"),
        ('{"mcpServers": {"a": {"command": "x", "disable": true}}}', "did you mean 'disabled'"),
        ('{"mcpServers": {"a": {"command": "x", "disabledTool": ["rm"]}}}', "did you mean 'disabledTools'"),
        ('{"mcpServers": {"a": {"command": "x", "requireConfirmation": true}}}', "would have no effect"),
        ('{"mcpServers": {"a": {"command": "x", "excludeTools": "rm"}}}', "excludeTools: Expected `array`"),
        ('{"mcpServers": {"a": {"command": "x", "disabled": "false"}}}', "disabled: Expected `bool"),
        ('{"disabledTools": ["rm"], "mcpServers": {}}', "move it into each server's entry"),
    ],
)
async def test_a_bad_file_is_refused_before_anything_starts(tmp_path, text, reason):
    (tmp_path / "mcp.json").write_text(text)
    with pytest.raises(ConfigError, match=reason):
        await open_mcp(tmp_path / "mcp.json").__aenter__()


@pytest.mark.full
async def test_the_rows_of_a_job_share_one_process_which_ends_with_the_block(tmp_path):
    (tmp_path / "mcp.json").write_text(json.dumps(servers(a=STDIO, off={"command": "none", "disabled": True})))
    model = ScriptedModel(lambda r: r.messages[-1].content if len(r.messages) > 1 else call("process_id"))
    async with open_mcp(tmp_path / "mcp.json") as tools:
        await run_job([f"row {n}" for n in range(50)], tmp_path / "out.jsonl", ChatPipeline(model, tools=tools))
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    [pid] = {int(row["messages"][-1]["content"]) for row in rows}
    assert len(rows) == 50
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
    with pytest.raises(ConfigError, match="is closed"):
        await named(tools)["process_id"]({})


@pytest.mark.full
async def test_a_stdio_servers_results_errors_and_environment(monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "shop-secret-value")
    monkeypatch.setenv("PRIVATE", "not for servers")
    entry = STDIO | {"env": {"API_TOKEN": "${SHOP_KEY}", "MODE": "${STREAMFLOW_UNSET:-plain}"}}
    async with open_mcp(servers(a=entry)) as offered:
        tools = named(offered)
        assert (tools["add"].spec.description, tools["add"].spec.parameters["required"]) == (
            "Add two numbers.",
            ["a", "b"],
        )
        assert await tools["add"]({"a": 1, "b": 2}) == ToolResult("3")
        assert await asyncio.gather(tools["meet"]({}), tools["meet"]({})) == [ToolResult("met")] * 2
        assert await tools["picture"]({}) == ToolResult("[image: image/png]")
        refused = await tools["refuse"]({})
        assert refused.is_error and "not today" in refused.content
        values = [(await tools["variable"]({"name": name})).content for name in ("API_TOKEN", "MODE", "PRIVATE")]
        assert values == ["***", "plain", "unset"]


@pytest.mark.full
async def test_a_crash_or_a_timeout_fails_only_its_own_call():
    async with open_mcp(servers(a=STDIO), timeout=3) as offered:
        tools = named(offered)
        for name, code in (("crash", "mcp_lost"), ("meet", "mcp_timeout")):
            with pytest.raises(StreamflowError) as raised:
                await tools[name]({})
            assert (raised.value.code, raised.value.disposition) == (code, Disposition.FAIL_ROW)
            assert await tools["add"]({"a": 1, "b": 2}) == ToolResult("3")


@pytest.mark.full
@pytest.mark.parametrize("kind", ["http", "sse"])
async def test_an_http_server_gets_its_headers_and_its_loss_stops_a_job(kind):
    with http_server(kind) as (url, process):
        entry = {"type": kind, "url": url, "headers": {"Authorization": "Bearer mcp-test-token"}}
        async with open_mcp(servers(a=entry)) as offered:
            tools = named(offered)
            assert await tools["authorized"]({}) == ToolResult("true")
            assert await asyncio.gather(tools["meet"]({}), tools["meet"]({})) == [ToolResult("met")] * 2
            process.kill()
            process.wait()
            with pytest.raises(StreamflowError):
                await tools["add"]({"a": 1, "b": 2})
            with pytest.raises(ConfigError, match="cannot connect to MCP server 'a'"):
                await tools["add"]({"a": 1, "b": 2})


@pytest.mark.full
async def test_tools_of_one_name_are_told_apart_and_may_need_approval():
    async with open_mcp(servers(one=STDIO, two=STDIO | {"approval": "always"})) as tools:
        chat = ChatSession(ScriptedModel([call("one_add", a=1, b=1), call("two_add", a=2, b=2), "ok"]), tools=tools)
        with pytest.raises(ApprovalNeededError, match="two_add"):
            await chat.send("add")
        await chat.resume({chat.pending[0].id: True})
    assert [message.content for message in chat.history if message.role == "tool"] == ["2", "4"]


@pytest.mark.full
async def test_a_server_that_does_not_start_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        silent = {"url": f"http://127.0.0.1:{unused.getsockname()[1]}/mcp"}
        for entry in ({"command": "no-such-program"}, {"command": sys.executable, "args": ["-c", ""]}, silent):
            with pytest.raises(ConfigError, match="cannot connect to MCP server 'bad'"):
                await open_mcp(servers(bad=entry, good=STDIO)).__aenter__()
    assert asyncio.all_tasks() == {asyncio.current_task()}


@pytest.mark.full
async def test_allow_and_deny_lists_choose_the_tools_in_any_clients_spelling():
    others = {"timeout": 5, "description": "", "autoApprove": [], "alwaysAllow": ["add"], "trust": True}
    entries = servers(
        a=STDIO | others | {"includeTools": ["a*", "meet"], "disabledTools": ["authorized", "long_gone"]},
        b=STDIO | {"enabled_tools": ["process.id", "crash"], "excludeTools": ["crash"]},
        off={"command": "none", "enabled": False},
    )
    async with open_mcp(entries) as tools:
        assert sorted(named(tools)) == ["add", "meet", "process_id"]
    for lists, reason in ({"disabledTools": ["crsah"]}, "did you mean 'crash'"), ({"tools": ["sum"]}, "no tool 'sum'"):
        with pytest.raises(ConfigError, match=reason):
            await open_mcp(servers(a=STDIO | lists)).__aenter__()
