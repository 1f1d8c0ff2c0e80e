"""Prompts from Parquet files, data frames, Arrow tables and Hugging Face datasets. A row's number is its line."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack
from tempfile import TemporaryFile
from typing import IO, Any

from streamflow.errors import MissingExtraError
from streamflow.jobs.inputs.csv_rows import check_distinct
from streamflow.jobs.inputs.fields import is_instance
from streamflow.jobs.inputs.rows import PromptMaker
from streamflow.jobs.inputs.source import BLOCK, Content
from streamflow.jobs.rows import InputError, Prompt

try:
    import pyarrow as pa
    import pyarrow.parquet
except ImportError:
    raise MissingExtraError("Reading Parquet or a data frame", "parquet") from None

_BATCH_BYTES = 4 * BLOCK
_BATCH_ROWS = 1024
_ARROW_ERRORS = (pa.ArrowException, ValueError, TypeError, OverflowError)

_Batch = list[list[Any]]
"""The values of each column."""


def read_parquet(content: Content, maker: PromptMaker) -> Iterator[Prompt]:
    """A prompt for each row. Parquet's index is at its end, so a pipe or a gzip file is first copied to disk."""
    source = content.source
    with ExitStack() as stack:
        file: IO[bytes] = source.file
        if source.gzipped or not source.seekable:
            file = stack.enter_context(TemporaryFile())
            file.writelines(content.blocks())

        def batches() -> Iterator[_Batch]:
            size = sum(about.row_group(group).total_byte_size for group in range(about.num_row_groups))
            for batch in table.iter_batches(_batch_rows(about.num_rows, size), use_threads=False):
                source.check_unchanged()
                yield _values(batch)

        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=source.read_size, pre_buffer=False)
            about = table.metadata
            source.expect(about.num_rows)
            count = yield from _prompts(table.schema_arrow, batches(), maker, source.pause)
        except (*_ARROW_ERRORS, OSError) as error:
            source.check_unchanged()
            raise InputError(f"{source.name} cannot be read as Parquet: {error}") from None
        # Arrow passes over a page whose header is damaged.
        if count != about.num_rows:
            raise InputError(f"{source.name} is damaged: it gives {count:,} of its {about.num_rows:,} rows")


def read_frame(frame: Any, maker: PromptMaker, pause: Callable[[], None]) -> Iterator[Prompt]:
    """A prompt for each row of a pandas frame, a `datasets.Dataset`, or whatever gives an Arrow stream."""
    maker.columns.add_format("frame")
    try:
        if is_instance(frame, "pandas", "DataFrame"):
            schema, batches = _from_pandas(frame)
        elif is_instance(frame, "datasets", "Dataset"):
            dataset = frame.with_format("arrow", columns=frame.format["columns"])
            schema, batches = dataset[:0].schema, _sliced(dataset.iter(_BATCH_ROWS // 8))
        else:
            stream = pa.RecordBatchReader.from_stream(frame)
            schema, batches = stream.schema, _sliced(stream)
        yield from _prompts(schema, batches, maker, pause)
    except _ARROW_ERRORS as error:
        raise InputError(f"{maker.source} cannot be read as a table: {error}") from None


def _from_pandas(frame: Any) -> tuple[pa.Schema, Iterator[_Batch]]:
    """A named index is a column. A column of mixed values, which Arrow refuses, has no type."""
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    columns, fields = [], []
    for name, series in frame.items():
        try:
            array = pa.array(series)
        except _ARROW_ERRORS:
            array = None
        # Arrow would give each dict the keys of all the others.
        if array is None or (series.dtype == object and pa.types.is_nested(array.type)):
            columns.append(series.astype(object).where(series.notna(), None).tolist())
        else:
            columns.append(array)
        fields.append((str(name), pa.null() if array is None else array.type))
    step = _batch_rows(len(frame), sum(column.nbytes for column in columns if type(column) is not list))

    def batches() -> Iterator[_Batch]:
        for start in range(0, len(frame), step):
            parts = [column[start : start + step] for column in columns]
            yield [part if type(part) is list else part.to_pylist() for part in parts]

    return pa.schema(fields), batches()


def _batch_rows(rows: int, size: int) -> int:
    return min(_BATCH_ROWS, 1 + _BATCH_BYTES * rows // max(size, 1))


def _sliced(tables: Iterable[Any]) -> Iterator[_Batch]:
    for table in tables:
        step = _batch_rows(table.num_rows, table.nbytes)
        for start in range(0, table.num_rows, step):
            yield _values(table.slice(start, step))


def _values(batch: Any) -> _Batch:
    return [column.to_pylist() for column in batch.columns]


def _writable(kind: pa.DataType) -> pa.DataType:
    """The type for a table output. Parquet's categories are text, and a schema does not hold their order."""
    if pa.types.is_dictionary(kind):
        is_text = kind.value_type in (pa.string(), pa.large_string(), pa.string_view())
        return pa.dictionary(kind.index_type, pa.string()) if is_text else kind.value_type
    return kind


def _prompts(
    schema: pa.Schema, batches: Iterable[_Batch], maker: PromptMaker, pause: Callable[[], None]
) -> Generator[Prompt, None, int]:
    keys, line = maker.respell(schema.names), 0
    check_distinct(keys, maker.source)
    maker.columns.add(keys, schema.names)
    typed = pa.schema(zip(keys, map(_writable, schema.types), strict=True))
    maker.columns.add_schema(typed.serialize().to_pybytes())
    for columns in batches:
        yield from maker.from_columns(keys, columns, line + 1)
        line += len(columns[0]) if columns else 0
        pause()
    return line
