"""The least that Python can do and still keep its answers: httptools and SQLite, with no order, check or retry."""

import asyncio
import hashlib
import sqlite3
import sys
from pathlib import Path
from urllib.parse import urlsplit

import httptools
import msgspec

url, prompts_path, out_path, concurrency = sys.argv[1:]
server = urlsplit(url)
HEAD = f"POST {server.path}/chat/completions HTTP/1.1\r\nhost: {server.netloc}\r\ncontent-length: %d\r\n\r\n".encode()
BUFFER = memoryview(bytearray(1 << 18))
unsaved = []


class Worker(asyncio.BufferedProtocol):
    """Sends the next prompt from the callback in which its last reply ends."""

    def __init__(self, prompts):
        self.prompts, self.parser, self.body = prompts, httptools.HttpResponseParser(self), bytearray()
        self.closed = asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        self.transport = transport
        self.send_next()

    def connection_lost(self, error):
        self.closed.set_result(None)

    def send_next(self):
        if not (line := next(self.prompts, None)):
            self.transport.close()
            return
        self.key = hashlib.blake2b(line, digest_size=16).digest()
        self.messages = [{"role": "user", "content": msgspec.json.decode(line)["prompt"]}]
        request = msgspec.json.encode({"model": "m", "messages": self.messages})
        self.transport.write(HEAD % len(request) + request)

    def get_buffer(self, hint):
        return BUFFER

    def buffer_updated(self, count):
        self.parser.feed_data(BUFFER[:count])

    def on_body(self, piece):
        self.body += piece

    def on_message_complete(self):
        self.messages.append(msgspec.json.decode(self.body)["choices"][0]["message"])
        unsaved.append((self.key, msgspec.json.encode({"messages": self.messages}) + b"\n"))
        self.body.clear()
        self.send_next()


def save(journal, out, rows):
    with journal:
        journal.executemany("INSERT INTO rows VALUES (?, ?)", rows)
    out.writelines(line for _, line in rows)


async def main():
    journal = sqlite3.connect(f"{out_path}.journal", check_same_thread=False)
    journal.executescript("PRAGMA journal_mode = WAL; CREATE TABLE rows (key BLOB, line BLOB)")
    connect = asyncio.get_running_loop().create_connection
    with Path(prompts_path).open("rb") as prompts, Path(out_path).open("wb") as out:
        opened = [await connect(lambda: Worker(prompts), server.hostname, server.port) for _ in range(int(concurrency))]
        running = {worker.closed for _, worker in opened}
        while running or unsaved:
            if running:
                _, running = await asyncio.wait(running, timeout=0.04)
            rows = unsaved.copy()
            unsaved.clear()
            await asyncio.to_thread(save, journal, out, rows)


asyncio.run(main())
