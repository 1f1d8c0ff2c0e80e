"""Files on an S3 server, a stand-in for the Hugging Face Hub and a web server, all on loopback."""

import gc
import io
import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import aclosing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from streamflow.jobs.inputs import read_prompts
from streamflow.jobs.rows import InputError
from tests.inputs.reading import asked, read

# The storage libraries close their sessions only when those are collected.
pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore::ResourceWarning")]

QUESTIONS = [f"question {n} {os.urandom(20).hex()}" for n in range(5000)]
JSONL = "".join(json.dumps({"prompt": question}) + "\n" for question in QUESTIONS).encode()


def parquet(questions):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"prompt": questions}), file := io.BytesIO(), row_group_size=500)
    return file.getvalue()


@pytest.fixture(autouse=True)
def small_requests(monkeypatch):
    from streamflow.flow.limiters import Backoff
    from streamflow.jobs.inputs import remote

    monkeypatch.setattr(remote, "_REQUEST_BYTES", 2**16)
    monkeypatch.setattr(remote, "_BACKOFF", Backoff(0.001))


@pytest.fixture(autouse=True)
def collected():
    """Collect the sessions while their warnings are ignored, and not in some later test."""
    yield
    while gc.collect():
        pass


class Relay:
    """Passes connections on to a port, and cuts one after each of the byte counts in `cuts` has come back."""

    def __init__(self, port):
        self.cuts, self.received, self._port = [], 0, port
        self.socket = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self.socket.accept()
                server = socket.create_connection(("127.0.0.1", self._port))
                for ends in ((client, server, False), (server, client, True)):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink, counted):
        with suppress(OSError), source:
            while data := source.recv(4096):
                self.received += len(data) * counted
                if counted and self.cuts and self.received > self.cuts[0]:
                    self.cuts.pop(0)
                    break
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def s3(monkeypatch, tmp_path):
    """A client of a bucket named "data", and the relay through which streamflow reaches it."""
    import boto3
    from moto.server import ThreadedMotoServer

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    settings = {
        **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "testing"),
        **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), str(tmp_path / "none")),
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "us-east-1",
        "NO_PROXY": "127.0.0.1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    port = server.get_host_and_port()[1]
    relay = Relay(port)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{relay.socket.getsockname()[1]}")
    client = boto3.Session().client("s3", endpoint_url=f"http://127.0.0.1:{port}")
    client.create_bucket(Bucket="data")
    with relay.socket:
        yield (lambda key, body: client.put_object(Bucket="data", Key=key, Body=body)), relay
    client.close()
    server.stop()


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
async def test_a_connection_that_is_cut_in_mid_file_loses_no_row(s3, name):
    put, relay = s3
    put(name, JSONL if name == "a.jsonl" else parquet(QUESTIONS))
    relay.cuts = [100_000, 200_000]
    assert asked(await read(f"s3://data/{name}")) == QUESTIONS
    assert not relay.cuts


async def test_a_remote_file_is_streamed_and_refused_if_it_changes(s3):
    put, relay = s3
    put("big.jsonl", JSONL * 4)
    async with aclosing(aiter(read_prompts("s3://data/big.jsonl"))) as prompts:
        await anext(prompts)
        assert relay.received < len(JSONL) * 2
        put("big.jsonl", JSONL.replace(b"question", b"QUESTION") * 4)
        with pytest.raises(InputError, match=r"s3://data/big\.jsonl changed while it was being read"):
            async for prompt in prompts:
                assert prompt.turns[0].startswith("question")


async def test_a_remote_folder_its_images_and_its_errors(s3, tmp_path):
    put, _ = s3
    (private := tmp_path / "private.png").write_bytes(b"\x89PNG")
    put("set/b.jsonl", "".join(json.dumps({"prompt": "b", "images": at}) + "\n" for at in ("cat.png", str(private))))
    for key, body in {"a.jsonl": '"a"', "cat.png": b"GIF89a", "_tmp/c.jsonl": '"c"'}.items():
        put(f"set/{key}", body)
    for url in ("s3://data/set", "s3://data/set/", "s3://data/set/*.jsonl"):
        first, beside, local = await read(url)
        assert (first.place, beside.turns[0][1].image_url.url[:14]) == ("s3://data/set/a.jsonl:1", "data:image/gif")
        assert str(local.error).startswith("s3://data/set/b.jsonl:2: the image")
    with pytest.raises(InputError, match=r"s3://data/gone\.csv cannot be read: there is no such file"):
        await read("s3://data/gone.csv")


@contextmanager
def serving(answer):
    """A web server. `answer(request)` gives a status, a body and how many of its bytes to send."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            status, body, sent = answer(self)
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(b"" if self.command == "HEAD" else body[:sent])

        do_GET = do_HEAD = do_POST = respond

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


async def test_a_web_server_with_no_ranges_is_read_again_up_to_where_it_was_cut():
    cuts = [200_000, 100_000]

    def answer(request):
        return 200, JSONL, cuts.pop() if cuts and request.command == "GET" else None

    with serving(answer) as url:
        prompts = await read(f"{url}/a.jsonl?signature=secret")
        assert (asked(prompts), prompts[0].source, cuts) == (QUESTIONS, f"{url}/a.jsonl", [])
        cuts = [100_000] * 20
        with pytest.raises(InputError, match="cannot be read") as refusal:
            await read(f"{url}/a.jsonl?signature=secret")
        assert "secret" not in str(refusal.value)


def test_shards_on_the_hub_through_the_command(tmp_path):
    files = {f"data/train-{n}.parquet": parquet([f"shard {n}"]) for n in (1, 0)} | {"data/test-0.parquet": b""}
    listing = [{"type": "file", "path": path, "size": len(body), "oid": path} for path, body in files.items()]

    def hub(request):
        path = unquote(urlsplit(request.path).path)
        if "/resolve/main/" in path:
            first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
            return 206, files[path.partition("/resolve/main/")[2]][first : last + 1], None
        if "/tree/" in path:
            found = listing if path.endswith("/data") else [{"type": "directory", "path": "data", "oid": "1"}]
        elif "/paths-info/" in path:
            wanted = unquote(request.rfile.read(int(request.headers["Content-Length"])).decode())
            found = [entry for entry in listing if entry["path"] in wanted]
        else:
            found = {"id": "owner/name", "sha": "0" * 40}
        return 200, json.dumps(found).encode(), None

    with serving(hub) as url:
        settings = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1", "HF_TOKEN": ""}
        source = "hf://datasets/owner/name/data/train-*.parquet"
        command = [sys.executable, "-m", "streamflow", "generate", source, "-o", "-", "--model", "mock:demo"]
        done = subprocess.run(command, env=os.environ | settings | {"NO_PROXY": "127.0.0.1"}, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert [json.loads(line)["messages"][0]["content"] for line in done.stdout.splitlines()] == ["shard 0", "shard 1"]
