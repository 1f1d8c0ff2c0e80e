"""Prompts from Parquet. A row's number stands for its line."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from tempfile import TemporaryFile
from typing import IO

from streamflow.errors import MissingExtraError
from streamflow.jobs.inputs.rows import PromptMaker
from streamflow.jobs.inputs.source import BLOCK, Source
from streamflow.jobs.prompt import InputError, Prompt

_BATCH_BYTES = 4 * BLOCK


def read_parquet(source: Source, blocks: Iterable[bytes], maker: PromptMaker, *, seekable: bool) -> Iterator[Prompt]:
    """A prompt for each row. Parquet's index is at its end, so what is not `seekable` goes to a temporary file."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise MissingExtraError("Reading Parquet", "parquet") from None

    with ExitStack() as stack:
        file: IO[bytes] = source.file
        if not seekable:
            file = stack.enter_context(TemporaryFile())
            file.writelines(blocks)
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=BLOCK, pre_buffer=False)
            source.rows = table.metadata.num_rows
            size = sum(table.metadata.row_group(group).total_byte_size for group in range(table.num_row_groups))
            batch_size = min(1024, 1 + _BATCH_BYTES * table.metadata.num_rows // (size + 1))
            names = maker.respell(table.schema_arrow.names)
            line = 0
            for batch in table.iter_batches(batch_size, use_threads=False):
                source.check_unchanged()
                for row in batch.rename_columns(names).to_pylist():
                    line += 1
                    yield maker.from_python(row, line)
                source.pause()
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            source.check_unchanged()
            raise InputError(f"{source.name} cannot be read as Parquet: {error}") from None
