"""Prompts from Parquet. A row's number stands for its line."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from tempfile import TemporaryFile
from typing import IO

from streamflow.errors import MissingExtraError
from streamflow.jobs.inputs.rows import PromptMaker
from streamflow.jobs.inputs.source import BLOCK, Source
from streamflow.jobs.prompt import InputError, Prompt

try:
    import pyarrow
    import pyarrow.parquet
except ImportError:
    raise MissingExtraError("Reading Parquet", "parquet") from None

_BATCH_BYTES = 4 * BLOCK


def read_parquet(source: Source, blocks: Iterable[bytes], maker: PromptMaker) -> Iterator[Prompt]:
    """A prompt for each row. Parquet's index is at its end, so a pipe or a gzip file is first copied to disk."""
    with ExitStack() as stack:
        file: IO[bytes] = source.file
        if source.size is None or source.gzipped:
            file = stack.enter_context(TemporaryFile())
            file.writelines(blocks)
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=BLOCK, pre_buffer=False)
            source.rows = table.metadata.num_rows
            size = sum(table.metadata.row_group(group).total_byte_size for group in range(table.num_row_groups))
            batch_size = min(1024, 1 + _BATCH_BYTES * table.metadata.num_rows // max(size, 1))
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
        # Arrow passes over a page whose header is damaged.
        if line != source.rows:
            raise InputError(f"{source.name} is damaged: it gives {line:,} of its {source.rows:,} rows")
