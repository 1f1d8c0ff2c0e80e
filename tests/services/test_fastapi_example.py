"""examples/service.py under a real uvicorn, on both event loops."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import aiohttp
import pytest

from streamflow import get_model
from streamflow.testing import MockProvider

pytestmark = pytest.mark.full
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
async def test_the_service_streams_batches_and_finishes_its_work_on_sigterm(loop, tmp_path):
    async with MockProvider(answer_tokens=20, token_rate=40) as mock:
        with socket.create_server(("127.0.0.1", 0)) as listener, (tmp_path / "log").open("w+") as log:
            command = [sys.executable, "-m", "uvicorn", "service:app", "--loop", loop, "--fd", str(listener.fileno())]
            variables = os.environ | {"MODEL": "demo", "BASE_URL": mock.url, "PYTHONASYNCIODEBUG": "1"}
            server = subprocess.Popen(command, cwd=EXAMPLES, env=variables, pass_fds=[listener.fileno()], stderr=log)
            try:
                async with aiohttp.ClientSession(f"http://127.0.0.1:{listener.getsockname()[1]}") as client:

                    async def embedded(text):
                        async with client.get("/embed", params={"text": text}) as reply:
                            return await reply.json()

                    texts = [f"text {number}" for number in range(100)]
                    vectors = await asyncio.gather(*map(embedded, texts))
                    assert mock.stats.requests < 100
                    assert vectors == await get_model("demo", base_url=mock.url).embed(texts)

                    async with client.get("/ask", params={"question": "A client that leaves"}) as left:
                        await left.content.readany()
                        left.close()
                    async with client.get("/ask", params={"question": "Why?"}) as reply:
                        first = await reply.content.readany()
                        server.send_signal(signal.SIGTERM)
                        assert len(first.split()) < len((first + await reply.read()).split()) == 20
                await asyncio.to_thread(server.wait)
            finally:
                server.kill()
                server.wait()
            log.seek(0)
            said = log.read()
    assert "Application shutdown complete" in said
    assert not any(sign in said for sign in ("Traceback", "never retrieved", "was destroyed", "never awaited")), said
