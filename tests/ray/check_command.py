"""`--ray local`, which starts and ends a Ray of its own."""

import asyncio
import json
import os
import signal
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest
from ray._private import ray_constants

from streamflow.jobs.executors.ray.cluster import start_local
from streamflow.testing import MockProvider
from tests.jobs.support import Desk, cli, numbered, start, until

TOOLS = """
from streamflow import tool
from sibling import status

@tool
def look(order: str) -> str:
    "Look up an order."
    print("noise")
    return status()
"""
SIBLING = """
from pathlib import Path

def status():
    return Path(__file__).with_name("status.txt").read_text()
"""


@pytest.fixture
def desk(tmp_path):
    desk = Desk(tmp_path)
    desk.write(numbered(40))
    return desk


async def test_tools_reach_local_workers_and_stdout_holds_only_rows(desk):
    for name, text in {"tools.py": TOOLS, "sibling.py": SIBLING, "status.txt": "shipped"}.items():
        (desk.folder / name).write_text(text)
    flags = ["--model", "mock:echo", "--tools", str(desk.folder / "tools.py"), "--ray", "local", "--workers", "3"]
    code, out, err = await cli(["generate", str(desk.prompts), "-o", "-", *flags])
    assert code == 0, err
    answers = [json.loads(line)["messages"][-1]["content"] for line in out.splitlines()]
    assert answers == [f"You said: {prompt} | look said: shipped" for prompt in numbered(40)]
    assert "Warning" not in err


async def test_a_local_ray_starts_nothing_that_would_look_past_loopback(desk):
    flags = ["--model", "mock:echo", "--ray", "local", "--workers", "1"]
    code, _, err = await cli(["generate", str(desk.prompts), "-o", str(desk.out), *flags])
    assert code == 0, err
    logs = {path.name for path in Path(os.environ["RAY_TMPDIR"], "ray", "session_latest", "logs").iterdir()}
    assert "raylet.out" in logs
    assert not {name for name in logs if name.startswith("dashboard.")}  # the server that asks which cloud this is


def test_a_ray_that_was_imported_for_clusters_still_starts_on_loopback(monkeypatch):
    def init(*args, **options):
        seen.append((ray_constants.ENABLE_RAY_CLUSTER, options["resources"]))

    seen = []
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    start_local(SimpleNamespace(init=init))
    assert (seen, ray_constants.ENABLE_RAY_CLUSTER) == ([(False, {"TPU": 0})], True)


@pytest.mark.parametrize("send", [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)], ids=["Ctrl-C", "SIGTERM"])
async def test_a_signal_lets_the_requests_in_flight_finish(desk, send):
    opened = asyncio.Event()

    async def respond(request):
        await opened.wait()
        return "Done."

    async with MockProvider(respond=respond) as mock:
        flags = ["--ray", "local", "--workers", "2", "--concurrency", "4"]
        process = await start(desk.command(mock.url, *flags), start_new_session=True)
        await until(lambda: mock.stats.in_flight == 4)
        send[0](process.pid, send[1])
        while b"Letting the requests" not in await process.stderr.readline():
            assert not process.stderr.at_eof()
        await asyncio.sleep(0.3)
        opened.set()
        _, err = await process.communicate()
        assert (process.returncode, b"4 written" in err) == (130, True), err.decode()
        assert (await cli(desk.command(mock.url)))[0] == 0
    assert mock.stats.requests == 40


async def test_a_wrong_address_is_refused_at_once(desk):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for address, why in [(f"127.0.0.1:{deaf.getsockname()[1]}", "no Ray cluster answers"), ("head", "HOST:PORT")]:
            command = ["generate", str(desk.prompts), "-o", str(desk.out), "--model", "mock:echo", "--ray", address]
            code, _, err = await cli(command)
            assert (code, why in err, "Traceback" in err) == (2, True, False), err
