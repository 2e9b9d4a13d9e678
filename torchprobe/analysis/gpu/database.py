"""The tables of an nsys export, as arrays. No text from the file ever becomes part of a query."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from torchprobe.errors import InputError

from .intervals import Array
from .model import MAX_NAME_CHARACTERS, MAX_ROWS

KERNELS = "CUPTI_ACTIVITY_KIND_KERNEL"


class Export:
    def __init__(self, connection: sqlite3.Connection, path: Path) -> None:
        self._connection, self._path = connection, path
        # Views and virtual tables could run for ever, and no export has them under these names.
        tables = connection.execute("select name from sqlite_master where type = 'table' and rootpage > 0")
        self._tables = {name for (name,) in tables}
        if not self._tables & {"StringIds", "NVTX_EVENTS", "META_DATA_EXPORT", "EXPORT_META_DATA", KERNELS}:
            raise InputError(f"{path} is an SQLite file, but not an export of Nsight Systems.")

    def select(self, table: str, columns: str, condition: str = "1") -> Iterator[Any]:
        if table not in self._tables:
            return iter(())
        if self._connection.execute("select 1 from pragma_table_xinfo(?) where hidden", (table,)).fetchone():
            raise InputError(f"{self._path} has computed columns in {table}, which no export of nsys has.")
        # Counting reads the whole table, and the row ids, which cost nothing, usually show that there is no need.
        ids = f"(select max(rowid) from {table}) - (select min(rowid) from {table})"
        size = f"select case when {ids} < {MAX_ROWS} then 0 else (select count(*) from {table}) end"
        if self._connection.execute(size).fetchone()[0] > MAX_ROWS:
            raise InputError(f"{self._path} has more than the limit of {MAX_ROWS:,} rows in {table}. Capture less.")
        return self._connection.execute(f"select {columns} from {table} where {condition}")

    def column_or(self, table: str, column: str, otherwise: object) -> str:
        """The SQL for a column that may be empty, or that some versions of nsys do not write."""
        listing = "select 1 from pragma_table_xinfo(?) where name = ?"
        if table in self._tables and self._connection.execute(listing, (table, column)).fetchone():
            return f"ifnull({column}, {otherwise})"
        return str(otherwise)

    def integers(self, table: str, *columns: str, condition: str = "1") -> Array:
        """A row for each of `columns`. An export leaves out the tables that would be empty."""
        # One string a column crosses into Python in half the time of one tuple a row.
        joined = ", ".join(f"cast(group_concat(({column}) | 0) as blob)" for column in columns)
        count, *texts = next(self.select(table, f"count(*), {joined}", condition), (0,))
        numbers = np.empty((len(columns), count), np.int64)
        for row, text in zip(numbers, texts if count else (), strict=False):
            values = np.fromstring(text or b"", np.int64, sep=",")
            if len(values) != count:
                raise InputError(f"{self._path} has a row in {table} that lacks a time or an id.")
            row[:] = values
        return numbers

    def strings(self, ids: set[Any]) -> dict[int, str]:
        return {key: text for key, text in self.select("StringIds", f"id, {as_text('value')}") if key in ids and text}

    def version(self) -> str | None:
        tables = ("META_DATA_EXPORT", "EXPORT_META_DATA")
        rows = chain(*(self.select(table, as_text("value"), "name = 'EXPORT_PRODUCT_VERSION'") for table in tables))
        return next((version for (version,) in rows), None)


def as_text(column: str) -> str:
    return f"substr(cast({column} as text), 1, {MAX_NAME_CHARACTERS})"


@contextmanager
def open_export(database: Path, original: Path) -> Iterator[Export]:
    """`original` is the name by which the user knows the file."""
    try:
        # Immutable, so that SQLite takes no lock and leaves no journal beside the file.
        with closing(sqlite3.connect(f"{database.resolve().as_uri()}?mode=ro&immutable=1", uri=True)) as connection:
            connection.text_factory = lambda text: text.decode(errors="replace")
            connection.execute("pragma trusted_schema = off")
            if connection.execute("pragma encoding").fetchone()[0] != "UTF-8":
                raise InputError(f"{original} is not in UTF-8, so it is not an export of Nsight Systems.")
            yield Export(connection, original)
    except (sqlite3.Error, UnicodeDecodeError) as error:
        raise InputError(f"{original} is not a whole export of Nsight Systems: {error}") from None
