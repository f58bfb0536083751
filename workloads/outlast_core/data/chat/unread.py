"""Tells the user which of a file's fields are no part of its samples."""

from collections import Counter
from itertools import islice

from outlast_core.data.chat.examples import Layout, read_records
from outlast_core.data.chat.fields import KEYS, has_value, key_of
from outlast_core.data.files import reading
from outlast_core.data.formats import format_of
from outlast_core.data.parquet import parquet_columns

_RECORDS = 1000
_MOST_NAMES = 20


def unread_remark(uri: str, layout: Layout) -> str | None:
    """Of the first records, since one may use a field that another has no need of."""
    unread = Counter[str]()
    read: set[str] = set()
    records = 0
    with reading(uri) as file:
        for record, example, _ in islice(read_records(uri, file, layout), _RECORDS):
            records += 1
            for name in (name for name, value in record.items() if has_value(value)):
                if key_of(name) in example.keys:
                    read.add(name)
                else:
                    unread[name] += 1
    names = list(unread)
    if format_of(uri) == "parquet":
        # Its records may lack the unknown columns.
        with reading(uri) as file:
            names = [n for n in parquet_columns(uri, file) if n in unread or key_of(n) not in KEYS]
    shown = [
        f"{name!r:.60}" + (f" (in {unread[name]:,} of them)" if name in read else "")
        for name in names
        if name.strip()
    ]
    if not (records and shown):
        return None
    where = f"its first {records:,} records" if records > 1 else "its first record"
    return f"in {where}, these fields are not read: {', '.join(shown[:_MOST_NAMES])}"
