import signal
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import openai
import pytest

from streamflow.testing import MockProvider
from tests.server.clients import HELLO

pytestmark = pytest.mark.full


@pytest.mark.parametrize(
    ("grace", "signals", "is_cut"),
    [(60, [signal.SIGTERM], False), (0, [signal.SIGTERM], True), (60, [signal.SIGTERM, signal.SIGINT], True)],
    ids=["finishes", "no grace", "second signal"],
)
async def test_a_signal_lets_an_answer_finish_or_the_exit_code_says_that_it_did_not(grace, signals, is_cut):
    async with MockProvider(answer_tokens=10_000 if is_cut else 20, token_rate=20) as provider:
        flags = ["--model", "m", "--base-url", provider.url, "--port", "0", "--grace", str(grace), "--access-log"]
        program = Path(sys.executable).with_name("streamflow")
        with subprocess.Popen(
            [program, "serve", *flags], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        ) as process:
            try:
                async with openai.AsyncOpenAI(base_url=process.stdout.readline().strip(), api_key="none") as client:
                    chunks = await client.chat.completions.create(model="m", messages=HELLO, stream=True)
                    for number in signals:
                        process.send_signal(number)
                    with pytest.raises(openai.APIError, match="shutting down") if is_cut else nullcontext():
                        assert [chunk async for chunk in chunks][-1].choices[0].finish_reason == "stop"
                _, log = process.communicate(timeout=60)
            finally:
                process.kill()
    assert (process.returncode, "answers unfinished: 1" in log) == (int(is_cut), is_cut)
    assert f"POST /v1/chat/completions {503 if is_cut else 200}" in log
