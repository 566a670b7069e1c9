"""The digest by which a later run recognizes a table that holds exactly an earlier run's answer.

It is stored in the table `fedopt_answers`, beside the user's table, in one of two formats:

1. `COUNT:SUM`, the sum of DuckDB's `hash()` of each row. That function may change between DuckDB versions,
   so this format is only read, and is replaced at the next commit.
2. `2:COUNT:SUM:ZONE`, the sum modulo 2**64 of 60 bits of the MD5 of each row's text, with zoned times
   formatted in `ZONE`. A commit updates it from the rows that it inserts and deletes.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from fedopt.common.duckdb_connection import Connection, quote_name, quote_text
from fedopt.errors import OutputError

_TABLE_NAME = "fedopt_answers"
_FORMAT_VERSION = "2"
_MODULUS = 2**64


class AnswerDigest:
    """The digest of one table, for the duration of one transaction."""

    def __init__(
        self,
        connection: Connection,
        table_name: Sequence[str],
        column_types: Mapping[str, str],
    ) -> None:
        """`column_types` has the table's stored columns, in order."""
        *schema, name = table_name
        self._connection = connection
        self._key = name.lower()
        self._table = ".".join(map(quote_name, table_name))
        self._digest_table = ".".join(map(quote_name, (*schema, _TABLE_NAME)))
        fields = ", ".join(_encode_field(column, sql_type) for column, sql_type in column_types.items())
        self._row_hash = f"CAST('0x' || left(md5(concat({fields})), 15) AS UBIGINT)"
        self._time_zone = str(self._fetch_value("SELECT current_setting('TimeZone')"))
        self._row_count = 0
        self._hash_sum = 0
        self._is_answer = False

    def load(self, *, verify: bool) -> bool:
        """Load the stored digest, and return whether the table is empty or holds an earlier answer.

        This creates the digest table if it is missing. The target table is scanned only with `verify`, or if
        the digest has an older format or another time zone.
        """
        self._connection.execute(
            f"CREATE TABLE IF NOT EXISTS {self._digest_table} (name VARCHAR, digest VARCHAR)"
        )
        stored = self._fetch_value(f"SELECT max(digest) FROM {self._digest_table} WHERE name = ?", self._key)
        if self._fetch_value(f"SELECT NOT EXISTS (FROM {self._table})"):
            self._is_answer = True
        elif stored is not None:
            self._is_answer = self._adopt_stored_digest(str(stored), verify)
        return self._is_answer

    def delete_all_rows(self) -> None:
        """Delete all rows of the target table, and reset the in-memory digest."""
        self._connection.execute(f"DELETE FROM {self._table}")
        self._row_count = 0
        self._hash_sum = 0

    def execute_change(self, statement: str, sign: int) -> None:
        """Run `statement`, an INSERT (`sign` 1) or a DELETE (`sign` -1), and update the digest."""
        result = self._connection.execute(f"{statement} RETURNING {self._row_hash} AS row_hash")
        hashes = np.asarray(result.fetchnumpy()["row_hash"], np.uint64)
        self._row_count += sign * len(hashes)
        self._hash_sum = (self._hash_sum + sign * int(hashes.sum())) % _MODULUS

    def save(self) -> None:
        """Store the digest, or remove it if the table has rows that are not a query's result."""
        self._connection.execute(f"DELETE FROM {self._digest_table} WHERE name = ?", [self._key])
        if self._is_answer:
            digest = f"{_FORMAT_VERSION}:{self._row_count}:{self._hash_sum}:{self._time_zone}"
            self._connection.execute(f"INSERT INTO {self._digest_table} VALUES (?, ?)", [self._key, digest])

    def _adopt_stored_digest(self, stored: str, verify: bool) -> bool:
        """Set the row count and hash sum from `stored`, and return whether the table matches it.

        A current digest is trusted unless `verify`. One of an older format or another time zone is verified
        and recomputed. Raise `OutputError` for an unknown format.
        """
        match stored.split(":", 3):
            case [_, _]:
                sql = f"SELECT count(*) || ':' || sum(hash(*COLUMNS(*))) FROM {self._table}"
                is_match = self._fetch_value(sql) == stored
            case [version, row_count, hash_sum, time_zone] if (
                version == _FORMAT_VERSION and row_count.isdecimal() and hash_sum.isdecimal()
            ):
                expected = (int(row_count), int(hash_sum))
                self._row_count, self._hash_sum = expected
                if time_zone == self._time_zone:
                    return not verify or self._compute_table_digest(time_zone) == expected
                is_match = self._compute_table_digest(time_zone) == expected
            case _:
                raise OutputError(
                    f"The digest of {self._table} in {_TABLE_NAME} has an unknown format."
                    " Upgrade fedopt, or empty the table."
                )
        self._row_count, self._hash_sum = self._compute_table_digest(self._time_zone)
        return is_match

    def _compute_table_digest(self, time_zone: str) -> tuple[int, int]:
        """Return the non-empty table's row count and hash sum, with times formatted in `time_zone`."""
        self._connection.execute(f"SET SESSION TimeZone = {quote_text(time_zone)}")
        sql = f"SELECT count(*), sum({self._row_hash}) FROM {self._table}"
        ((row_count, hash_sum),) = self._connection.execute(sql).fetchall()
        self._connection.execute(f"SET SESSION TimeZone = {quote_text(self._time_zone)}")
        return row_count, hash_sum % _MODULUS

    def _fetch_value(self, sql: str, *parameters: object) -> object:
        """Run `sql` with `parameters`, and return the first column of its first row."""
        return self._connection.execute(sql, parameters).fetchall()[0][0]


def _encode_field(column: str, sql_type: str) -> str:
    """Return SQL for the length-prefixed text of `column`, or `-` for NULL."""
    text = f"CAST({quote_name(column)} AS VARCHAR)"
    if "DOUBLE" in sql_type or "FLOAT" in sql_type:  # Compression may drop the sign of zero and NaN.
        text = rf"regexp_replace({text}, '-(0\.0\b|nan)', '\1', 'g')"
    return f"coalesce(strlen({text}) || ':' || {text}, '-')"
