"""Plants a secret in every place that takes one, has a server send it back, and searches all that comes out."""

import json
import logging
import sys
import threading
import traceback
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import StringIO
from urllib.parse import quote

import aiohttp
import pytest
from msgspec.structs import replace

from streamflow import ChatPipeline, StreamflowError, as_pipeline, get_model, run_job, tool
from streamflow.cli.app import main, run
from streamflow.llm.messages import AssistantMessage, Logprob, UserMessage
from streamflow.llm.model import Reply, Request
from streamflow.masking import register_secret
from streamflow.server.app import create_app, serving
from streamflow.testing import MockProvider, call
from tests.wire.frames import Heard

# Each is a core that no escaping changes, and then characters that a URL or JSON may escape.
CORES = {place: f"{place}7Qx2Lm9Zr4Tk" for place in ("variable", "keyword", "header", "query", "password", "param")}
SECRETS = {place: f"{core}/+a=" for place, core in CORES.items()}
BASIC = b64encode(f"me:{SECRETS['password']}".encode()).decode()
# The start of each, which is all that a message keeps if it is cut short before it is masked.
TRACES = [*(core[:-8] for core in CORES.values()), BASIC[:16]]
FAILURES = ["400", "500", "error in 200", "no JSON"]
STOPS = ["401", "redirect"]


class Echo(BaseHTTPRequestHandler):
    """Sends back the request's URL, headers and parameters, in the way that `always` or else its prompt names."""

    always = None

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = body.pop("messages")[-1]["content"]
        asked = self.always or prompt
        sent = " ".join([self.path, *self.headers.values(), body.get("api_key", "")])
        message = {"role": "assistant", "content": sent, "reasoning_content": sent}
        answer = {"choices": [{"index": 0, "message": message, "delta": message, "finish_reason": "stop"}]}
        if asked == "fine":
            message.update(content="Fine.", reasoning_content=None)
        error = json.dumps({"error": {"message": sent * 20}}).replace("/", "\\/")
        if asked == "no JSON":
            self.reply(200, f"<html>{sent * 20}")
        elif asked == "redirect":
            self.reply(307, "", Location=self.path)
        elif asked in FAILURES + STOPS:
            self.reply(int(asked[-3:]), error)
        elif body.get("stream"):
            self.reply(200, f"data: {json.dumps(answer)}\n\ndata: [DONE]\n\n", **{"Content-Type": "text/event-stream"})
        else:
            self.reply(200, json.dumps(answer))

    def reply(self, status, text, **headers):
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(text), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def address():
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(params=["key", "password"])
def model(request, address):
    """The flags of a model with secrets. A URL's password cannot be combined with a key."""
    if request.param == "password":
        return ["--model", "m", "--base-url", f"http://me:{quote(SECRETS['password'], safe='')}@{address}/v1"]
    url = f"http://{address}/v1?code={quote(SECRETS['query'], safe='')}"
    others = ["--header", f"X-Team={SECRETS['header']}", "--param", f"api_key={SECRETS['param']}"]
    return ["--model", "m", "--base-url", url, "--api-key-env", "PLANTED", *others]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PLANTED", SECRETS["variable"])
    for module in "jobs", "bench":
        monkeypatch.setattr(f"streamflow.cli.{module}.prepare_for_load", lambda: None)
    caplog.set_level(logging.DEBUG)


@pytest.fixture
def streamflow(monkeypatch):
    def streamflow(*words, stdin=""):
        monkeypatch.setattr("streamflow.masking._secrets", [])  # as in a new process
        monkeypatch.setattr(sys, "argv", ["streamflow", *words])
        monkeypatch.setattr(sys, "stdin", StringIO(stdin))
        return run(list(words))

    return streamflow


@pytest.fixture
def leaks(tmp_path, capsys, caplog):
    """Each secret that stands in the output, the log, a file or the given texts, with where it stands."""

    def leaks(**texts):
        files = {path.name: path.read_bytes().decode("latin-1") for path in tmp_path.iterdir()}
        texts |= {"output": "".join(capsys.readouterr()), "log": caplog.text, **files}
        return [(name, trace) for name, text in texts.items() for trace in TRACES if trace in text]

    return leaks


def job(folder, *prompts):
    (folder / "prompts.txt").write_text("\n".join(prompts))
    return ["generate", "prompts.txt", "-o", "out.jsonl", "--events", "events.jsonl", "--max-retries", "0"]


@pytest.mark.parametrize("streaming", ["--stream", "--no-stream"])
@pytest.mark.parametrize("prompts", [["fine", *FAILURES], ["answer", "400"]], ids=["errors", "answer"])
def test_a_job_and_its_reports(streamflow, model, leaks, tmp_path, prompts, streaming):
    assert streamflow(*job(tmp_path, *prompts), *model, streaming, "--concurrency", "1") == 3
    assert json.loads((tmp_path / "out.jsonl").read_text())["metadata"].get("masked", False) == ("answer" in prompts)
    assert streamflow("inspect", "out.jsonl", "--html", "report.html") == 0
    assert streamflow("inspect", "out.jsonl", "--json") == 0
    assert streamflow("export", "out.jsonl", "--format", "trl", "-o", "train.jsonl") == 0
    assert leaks() == []


@pytest.mark.parametrize("stream", [False, True])
async def test_a_key_in_any_field_of_a_reply_or_split_between_chunks(leaks, stream):
    register_secret(key := SECRETS["keyword"])
    message = AssistantMessage(f"It is {key}.", f"Say {key}", (call(key),))
    async with MockProvider(respond=lambda _: Reply(message, model=key), chunks=99) as server:
        request, heard = Request([UserMessage("a")], stream=stream), Heard()
        async with get_model("m", base_url=server.url) as model:
            reply = await model.complete(request, heard)
    assert (reply.text, reply.masked, reply.model) == ("It is ***.", True, "***")
    assert heard.text.endswith("***.") == stream
    assert leaks(reply=repr(replace(reply, body=None)), heard=heard.text + heard.thinking) == []


@pytest.mark.parametrize("stream", [False, True])
async def test_the_request_log_saved_calls_and_a_table(leaks, tmp_path, stream):
    key = SECRETS["keyword"]

    @as_pipeline("twice", "mock:m")
    async def twice(context):
        await model.complete(Request([UserMessage("a")], stream=stream))
        await context.once("noted", lambda: key)
        reply = await model.complete(Request([UserMessage("b")], stream=stream))
        return {"messages": [UserMessage("b"), reply.message], "metadata": {"mine": key}}

    async with (
        MockProvider(respond=lambda _: f"It is {key}.", chunks=99) as server,
        get_model("m", base_url=server.url, api_key=key, log_requests="log.jsonl") as model,
    ):
        await run_job(["fine"], "out.csv", twice, events="events")
    bodies = [json.loads(line)["response"]["body"] for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert [body == "***" for body in bodies] == [stream] * 2
    assert "It is ***." in (tmp_path / "out.csv").read_text()
    assert leaks() == []


async def test_a_masked_answer_loses_the_tokens_that_spell_the_key():
    register_secret(key := SECRETS["keyword"])
    message = AssistantMessage(key, logprobs=tuple(Logprob(each, 0.0) for each in key))
    async with MockProvider(respond=lambda _: message) as server:
        reply = await get_model("m", base_url=server.url).generate("a", logprobs=True)
    assert (reply.message, reply.masked) == (AssistantMessage("***"), True)


@pytest.mark.parametrize("batch_api", [False, True])
async def test_saved_calls_and_the_request_log_lack_the_tokens_that_spell_the_key(leaks, tmp_path, batch_api):
    key = SECRETS["keyword"]
    message = AssistantMessage(key, logprobs=(Logprob("piece-one", 0.0), Logprob("piece-two", 0.0)))

    @as_pipeline("tokens")
    async def tokens(context):
        reply = await context.model.generate("a", logprobs=True)
        return {"said": [reply.text, reply.masked]}

    async with MockProvider(respond=lambda _: message) as server:
        model = get_model("m", base_url=server.url, api_key=key, log_requests="log.jsonl")
        await run_job(["a"], "out.jsonl", tokens.with_model(model), batch_api=batch_api)
    assert json.loads((tmp_path / "out.jsonl").read_text())["said"] == ["***", True]
    assert [path.name for path in tmp_path.iterdir() if b"piece-" in path.read_bytes()] == []
    assert leaks() == []


@pytest.mark.parametrize("prompt", STOPS)
def test_a_job_that_stops(streamflow, model, leaks, tmp_path, monkeypatch, prompt):
    monkeypatch.setattr(Echo, "always", prompt)
    assert streamflow(*job(tmp_path, prompt), *model) == 1
    assert leaks() == []


def test_a_dry_run(streamflow, model, leaks, tmp_path):
    assert streamflow(*job(tmp_path, "fine"), *model, "--dry-run") == 0
    assert leaks() == []


def test_a_saved_chat(streamflow, model, leaks, tmp_path):
    streamflow("chat", *model, "--save", "chat.json", stdin="fine\nanswer\n400\n")
    assert "Fine." in (tmp_path / "chat.json").read_text()
    assert leaks() == []


def test_a_benchmark(streamflow, model, leaks, tmp_path):
    job(tmp_path, "answer", "400", "no JSON")
    files = ["--json", "bench.json", "--jsonl", "bench.jsonl", "--html", "bench.html"]
    streamflow("bench", *model, "--prompts", "prompts.txt", "--reuse-prompts", "--requests", "3", *files)
    assert (tmp_path / "bench.html").exists()
    assert leaks() == []


@pytest.mark.parametrize(
    "mistake",
    [
        ["--api-key", "{}"],
        ["--api-key={}"],
        ["--api-key-env", "{}"],
        ["--header", "Authorization:", "Bearer", "{}"],
        ["--header", "Authorization: Bearer {}"],
        ["--base-url", "127.0.0.1/v1?key={}"],
        ["--base-url", "http://me:{}@127.0.0.1:port/v1"],
    ],
    ids=" ".join,
)
def test_a_mistyped_flag(streamflow, leaks, tmp_path, address, mistake):
    flags = [word.format(SECRETS["keyword"]) for word in mistake]
    assert streamflow(*job(tmp_path, "fine"), "--model", "m", "--base-url", f"http://{address}/v1", *flags) == 2
    assert leaks() == []


@pytest.mark.parametrize(
    "line",
    [
        'api_key = "{}"',
        'api_key = "{}',
        'header = {{Authorization = "Bearer {}"}}',
        'header = ["X-Api-Key={}"]',
        'param = {{extra = {{api_key = "{}"}}}}',
        'base_url = "http://me:{}@127.0.0.1/v1"',
        'base_url = "http://{}@127.0.0.1/v1"',
        'base_url = "http://127.0.0.1/v1?key={}"',
    ],
)
def test_a_config_file_is_refused(streamflow, leaks, tmp_path, capsys, line):
    (config := tmp_path / "job.toml").write_text(line.format(CORES["keyword"]))
    assert streamflow(*job(tmp_path, "fine"), "--model", "mock:m", "--config", "job.toml") == 2
    config.unlink()
    said = capsys.readouterr().err
    assert said.startswith("streamflow: job.toml")
    assert leaks(said=said) == []


@pytest.mark.parametrize("prompt", FAILURES + STOPS)
async def test_an_error_and_its_traceback(address, leaks, prompt):
    async with get_model("m", base_url=f"http://{address}/v1", api_key=SECRETS["keyword"], max_retries=0) as model:
        with pytest.raises(StreamflowError) as caught:
            await model.generate(prompt)
    shown = "".join(traceback.format_exception(caught.value))
    assert leaks(traceback=shown, fields=repr(vars(caught.value)), model=repr(model)) == []


def test_the_traceback_of_a_crash(monkeypatch, capsys):
    def crash(arguments):
        register_secret(SECRETS["keyword"])
        raise RuntimeError(SECRETS["keyword"])

    monkeypatch.setattr("streamflow.cli.app.run", crash)
    with pytest.raises(SystemExit, match="1"):
        main()
    assert capsys.readouterr().err.endswith("RuntimeError: ***\n")


async def test_a_tools_result(address, leaks):
    @tool
    def environment() -> dict[str, str]:
        """Show the environment."""
        return {"KEY": SECRETS["keyword"]}

    async with get_model("m", base_url=f"http://{address}/v1", api_key=SECRETS["keyword"]):
        result = await run_job(["fine"], "out.jsonl", ChatPipeline("mock:m", tools=[environment]), events="events")
    assert "***" in result.output_path.read_text()
    assert leaks() == []


@pytest.mark.parametrize("prompt", ["answer", "400", "401"])
async def test_the_endpoints_reply(address, leaks, prompt):
    app = create_app(get_model("m", base_url=f"http://{address}/v1", api_key=SECRETS["keyword"]))
    async with serving(app) as url, aiohttp.ClientSession() as client:
        request = {"messages": [{"role": "user", "content": prompt}]}
        async with client.post(f"{url}/chat/completions", json=request) as reply:
            assert (reply.status == 200) == (prompt == "answer")
            assert leaks(reply=await reply.text()) == []


async def test_an_exception_in_a_users_code(address, leaks):
    def judge(record):
        raise RuntimeError(f"refused {SECRETS['keyword']}")

    pipeline = ChatPipeline(get_model("m", base_url=f"http://{address}/v1", api_key=SECRETS["keyword"]))
    result = await run_job(["fine"], "out.jsonl", pipeline, validators=[judge], on_failure="skip")
    assert "refused ***" in result.errors_path.read_text()
    assert leaks() == []
