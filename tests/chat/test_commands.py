"""`streamflow chat` and `streamflow serve`, as processes."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import openai
import pytest

from streamflow import ChatSession

ROOT = Path(__file__).parents[2]
STREAMFLOW = [sys.executable, "-m", "streamflow"]
CHAT = [*STREAMFLOW, "chat", "--model", "mock:echo", "--tools", str(ROOT / "examples" / "chat_tools.py")]


@contextmanager
def terminal(*command):
    """Gives a function that types, then reads up to a prompt."""
    ours, theirs = os.openpty()
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)

        def type_until(keys, prompt):
            os.write(ours, keys.encode())
            seen = b""
            while prompt.encode() not in seen:
                seen += os.read(ours, 4096)
            return seen.decode()

        try:
            yield type_until
        finally:
            process.kill()
            os.close(ours)


def test_piped_lines_are_messages_and_cannot_approve_or_control_the_terminal():
    done = subprocess.run(CHAT, input='\x1b[2Jone\n\n"""\ny\nes\n"""\n', capture_output=True, text=True)
    denied = " | cancel_order said: The user denied this call, so it was not run.\n"
    assert (done.returncode, done.stdout) == (0, f"You said: \\x1b[2Jone{denied}You said: y\nes{denied}")


@pytest.mark.full
def test_a_chat_killed_at_an_approval_asks_again(tmp_path):
    command = [*CHAT, "--save", str(tmp_path / "chat.json")]
    with terminal(*command) as type_until:
        type_until("", "> ")
        assert "wants to run cancel_order" in type_until("Cancel it\n", "Allow? [y/N] ")
    with terminal(*command) as type_until:
        assert "Continuing" in type_until("", "Allow? [y/N] ")
        assert "You said: Cancel it | cancel_order said: there is no open order" in type_until("y\n", "> ")
    saved = json.loads((tmp_path / "chat.json").read_text())
    assert ("paused" in saved, len(saved["messages"])) == (False, 4)


@pytest.mark.full
def test_only_a_yes_typed_after_the_question_approves():
    with terminal(*CHAT) as type_until:
        type_until("", "> ")
        type_until("Cancel it\nyes\n", "Allow? [y/N] ")
        assert "cancel_order rejected" in type_until("n\n", "> ")


@pytest.mark.full
def test_pasted_lines_are_one_message_and_a_saved_chat_has_one_writer(tmp_path):
    command = [*STREAMFLOW, "chat", "--model", "mock:echo", "--save", str(tmp_path / "chat.json")]
    with terminal(*command) as type_until:
        type_until("", "> ")
        type_until("\x1b[200~one\rtwo\x1b[201~\r", "You said: one\r\ntwo")
        second = subprocess.run(command, input="hi", capture_output=True, text=True)
    assert (second.returncode, "another chat is using" in second.stderr) == (2, True)


@pytest.mark.parametrize(("typed", "reason"), [(b"caf\xe9\n", b"not utf-8"), (b'"""\nhello\n', b"no closing")])
def test_a_message_that_cannot_be_read_whole_is_not_sent(typed, reason):
    done = subprocess.run(CHAT, input=typed, capture_output=True)
    assert (done.returncode, done.stdout, reason in done.stderr) == (2, b"", True)


def test_a_file_that_is_no_chat_is_left_alone(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    done = subprocess.run([*CHAT, "--save", notes], input="hi", capture_output=True, text=True)
    assert (done.returncode, "not a saved chat" in done.stderr, notes.read_text()) == (2, True, "mine")


@pytest.mark.full
def test_serve_answers_with_its_token_until_it_is_stopped():
    command = [*STREAMFLOW, "serve", "--model", "mock:echo", "--port", "0", "--require-key-env", "SERVE_TOKEN"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | {"SERVE_TOKEN": "t"}) as process:
        try:
            with openai.OpenAI(base_url=process.stdout.readline().strip(), api_key="t") as client:
                reply = client.chat.completions.create(model="m", messages=[{"role": "user", "content": "hi"}])
                with pytest.raises(openai.AuthenticationError):
                    client.with_options(api_key="wrong").models.list()
        finally:
            process.send_signal(signal.SIGTERM)
    assert (reply.choices[0].message.content, process.returncode) == ("You said: hi", 0)


@pytest.mark.full
def test_a_job_takes_its_tools_from_an_mcp_file(tmp_path):
    command = [*STREAMFLOW, "generate", "examples/prompts.jsonl", "-o", str(tmp_path / "out.jsonl")]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    flags = ["--model", "mock:echo", "--mcp", "examples/mcp.json"]
    subprocess.run([*command, *flags], cwd=ROOT, env=os.environ | {"PATH": path}, check=True, capture_output=True)
    assert "order_status said: unknown" in (tmp_path / "out.jsonl").read_text()


@pytest.mark.full
def test_retry_answers_a_saved_chat_that_failed_after_a_tool_had_run(tmp_path):
    asked = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "Where?"},
        {"role": "assistant", "tool_calls": [asked]},
        {"role": "tool", "tool_call_id": "c", "content": "here"},
    ]
    (tmp_path / "chat.json").write_text(ChatSession("mock:echo", messages=messages).to_json())
    with terminal(*STREAMFLOW, "chat", "--model", "mock:echo", "--save", str(tmp_path / "chat.json")) as type_until:
        type_until("", "> ")
        type_until("/retry\n", "You said: Where? | look said: here")
        type_until("/retry\n", "no failed step to try again")
