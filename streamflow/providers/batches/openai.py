"""OpenAI's batch service: a file is uploaded, and a batch is made of it."""

import msgspec
from msgspec import Struct

from streamflow.providers.batches.service import BatchService, Upload
from streamflow.wire.batches import OpenAIBatch, OpenAILine, Status

# JSON holds no raw line break, so nothing in the file can pass for a boundary.
_FORM = (
    '--{0}\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
    '--{0}\r\nContent-Disposition: form-data; name="file"; filename="streamflow-{0}.jsonl"\r\n'
    "Content-Type: application/octet-stream\r\n\r\n"
)


class _File(Struct):
    id: str


class OpenAIBatches(BatchService):
    most_requests, most_bytes = 50_000, 199_000_000
    _path, _cursor, _batch, _line = "batches", "after", OpenAIBatch, OpenAILine

    def entry(self, custom_id: str, body: bytes, first: bool) -> bytes:
        line = b'{"custom_id":"%b","method":"POST","url":"/v1/%b","body":%b}\n'
        return line % (custom_id.encode(), self.codec.path.encode(), body)

    async def submit(self, upload: Upload) -> Status:
        around = _FORM.format(upload.tag).encode(), f"\r\n--{upload.tag}--\r\n".encode()
        content_type = f"multipart/form-data; boundary={upload.tag}"
        file = await self._send_file("files", _File, upload, around, content_type, commits=False)
        await upload.committing(file.id)
        order = {
            "input_file_id": file.id,
            "endpoint": f"/v1/{self.codec.path}",
            "completion_window": "24h",
            "metadata": {"streamflow": upload.tag},
        }
        return (await self._call("POST", (self._path,), OpenAIBatch, data=msgspec.json.encode(order))).summary()

    async def find(self, tag: str, rows: int, sent_at: float, file: str | None) -> tuple[str | None, list[str]]:
        return next((status.id for status in await self._since(sent_at) if status.input_file == file), None), []

    def _output_path(self, output: str) -> tuple[str, ...]:
        return "files", output, "content"
