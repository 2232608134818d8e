"""The rows of data that a Python program holds, as they would be read from a file."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from mlaquant.config.data import STREAM_RECORDS, Records, is_dataset
from mlaquant.data.columns import size_of
from mlaquant.data.files import Rows, arrow_rows
from mlaquant.utils.progress import log

STREAM_CHARACTERS = 2**28


def rows_in_memory(records: Records) -> Rows:
    data = records.rows
    if is_dataset(data, "IterableDataset"):
        rows = _start_of_stream(records)
    elif is_dataset(data, "Dataset") and data.format["type"] != "custom":
        # As Arrow, pictures and sound beside the text stay undecoded, and a format set for torch has no effect.
        rows = (row for batch in data.with_format("arrow").iter(256) for row in arrow_rows(batch))
    else:
        rows = map(_plain, data)
    for index, row in enumerate(rows):
        yield f"item {index}", row


def _start_of_stream(records: Records) -> Iterator[Any]:
    stream, size = records.rows.with_format(None), 0
    for count, row in enumerate(stream.decode(False) if stream.features else stream, 1):
        yield (plain := dict.fromkeys(row) | _plain(row, nulls=not stream.features))
        if (size := size + size_of(plain)) > STREAM_CHARACTERS or count == STREAM_RECORDS:
            log.info("Only the first %d records of %s are shuffled and used", count, records)
            return


def _plain(value: Any, nulls: bool = True) -> Any:
    """A value in JSON's types, where it has one. Arrow fills up objects with `nulls`, and pandas rows with NaN."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(x, nulls) for key, x in value.items() if nulls or x is not None}
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return [_plain(x, nulls) for x in value]
    return None if isinstance(value, float) and math.isnan(value) else value
