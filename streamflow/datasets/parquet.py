"""Writing Parquet, with one schema whatever the rows hold."""

from collections.abc import Iterable, Iterator
from typing import BinaryIO

import msgspec

from streamflow.datasets.dataset import DatasetError
from streamflow.errors import MissingExtraError
from streamflow.llm.usage import Usage

try:
    import pyarrow as pa
    import pyarrow.json
    import pyarrow.parquet
except ImportError:
    raise MissingExtraError("Writing Parquet", "parquet") from None

_GROUP_BYTES = 8 * 2**20
_LONGEST_PARSED = 900_000

_TEXT = pa.string()
_CALL = pa.struct({"id": _TEXT, "type": _TEXT, "function": pa.struct({"name": _TEXT, "arguments": _TEXT})})
_IDS = pa.list_(pa.int64())
_TOKEN = {"token": _TEXT, "logprob": pa.float64(), "bytes": pa.list_(pa.int64()), "id": pa.int64()}
_MESSAGE = pa.struct(
    {
        "role": _TEXT,
        "content": _TEXT,
        "parts": _TEXT,
        "thinking": _TEXT,
        "tool_calls": pa.list_(_CALL),
        "tool_call_id": _TEXT,
        "name": _TEXT,
        "is_error": pa.bool_(),
        "logprobs": pa.list_(pa.struct(_TOKEN | {"top_logprobs": pa.list_(pa.struct(_TOKEN))})),
        "token_ids": _IDS,
        "prompt_token_ids": _IDS,
    }
)
_USAGE = pa.struct({name: pa.float64() if name == "cost_usd" else pa.int64() for name in Usage.__struct_fields__})
_SCHEMA = pa.schema(
    {
        "index": pa.int64(),
        "messages": pa.list_(_MESSAGE),
        "fields": _TEXT,
        "tools": _TEXT,
        "model": _TEXT,
        "usage": _USAGE,
        "metadata": _TEXT,
    }
)


def write_parquet(lines: Iterable[bytes], file: BinaryIO) -> int:
    """Write rows, given as JSON, a group at a time. Returns their number."""
    count = 0
    with pyarrow.parquet.ParquetWriter(file, _SCHEMA, compression="zstd") as writer:
        for group in _groups(lines):
            try:
                table = _to_table(group)
            except (pa.ArrowInvalid, OverflowError) as error:
                raise DatasetError(f"a row's index or usage does not fit a Parquet column: {error}") from None
            writer.write_table(table)
            count += table.num_rows
    return count


def _to_table(lines: list[bytes]) -> pa.Table:
    """Arrow parses short rows of JSON faster than it converts Python's objects, but refuses long ones."""
    if max(map(len, lines)) > _LONGEST_PARSED:
        return pa.Table.from_pylist([msgspec.json.decode(line) for line in lines], _SCHEMA)
    data = b"".join(lines)
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    parsing = pyarrow.json.ParseOptions(explicit_schema=_SCHEMA, unexpected_field_behavior="ignore")
    return pyarrow.json.read_json(pa.BufferReader(data), reading, parsing)


def _groups(lines: Iterable[bytes]) -> Iterator[list[bytes]]:
    group, size = [], 0
    for line in lines:
        group.append(line)
        size += len(line)
        if size >= _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group
