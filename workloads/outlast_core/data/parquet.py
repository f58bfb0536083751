"""The rows of a Parquet file."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import pyarrow.parquet as pq

from outlast_core.data.formats import compression_of
from outlast_core.data.unpacking import unpacked


def parquet_rows(
    uri: str, file: IO[bytes], choose_columns: Callable[[list[str]], list[str]]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row after its place, such as `a.parquet, row 3`."""
    with opened_parquet(uri, file) as table:
        columns = choose_columns(table.schema_arrow.names)
        batches = table.iter_batches(batch_size=256, columns=columns, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield f"{uri}, row {number}", row


def parquet_columns(uri: str, file: IO[bytes]) -> list[str]:
    with opened_parquet(uri, file) as table:
        return list(table.schema_arrow.names)


@contextmanager
def opened_parquet(uri: str, file: IO[bytes]) -> Iterator[pq.ParquetFile]:
    with ExitStack() as stack:
        # pandas names a file .parquet.gzip for the compression of its columns.
        is_plain = file.read(4) == b"PAR1"
        file.seek(0)
        if compression_of(uri) and not is_plain:
            # Parquet is read from its end, which a compressed stream cannot do.
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(unpacked(uri, file), copy)
            file = copy
        yield pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)


def as_text(value: Any) -> Any:
    """Some writers store strings as plain binary."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
