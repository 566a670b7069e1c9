"""The connection through which one operator runs its statements in DuckDB."""

import re
from collections import deque
from collections.abc import Generator, Iterable, Mapping, Sequence

import pyarrow as pa

from fedopt.common.duckdb_connection import ERRORS, ArrowView, DatabasePool, SessionContext, get_error_message
from fedopt.errors import ExecutionError
from fedopt.execution.batch import Batch
from fedopt.execution.batch_config import BatchConfig
from fedopt.plan.expressions import Column
from fedopt.plan.nodes.passthrough import needs_statistics
from fedopt.plan.types import relabel_time_zones

_EMPTY_TABLE = pa.Table.from_arrays([], [])
_DUCKDB_VECTOR_ROWS = 2_048


class DuckDBSession:
    """A DuckDB connection whose views and tables are private, and are dropped when it closes."""

    def __init__(
        self,
        context: SessionContext,
        config: BatchConfig,
        *,
        reorders_joins: bool,
        preserves_order: bool,
        databases: DatabasePool | None = None,
    ) -> None:
        """Connect to an instance of `databases`, or to a private instance if that is None.

        Args:
            reorders_joins: Whether DuckDB may reorder joins. It cannot see how many rows an Arrow stream has,
                so the planner's order is usually better.
            preserves_order: Whether aggregates must see their rows in input order, which takes one thread.
        """
        self.thread_count = 1 if preserves_order else config.workers
        disabled_optimizers = []
        if not reorders_joins:
            disabled_optimizers += ["join_order", "build_side_probe_side"]
        if preserves_order:
            disabled_optimizers.append("grouping_sets")  # It would compute a subtotal from its groups.
        settings = {
            "temp_directory": "",  # A runaway query would fill the disk, in the working directory.
            "asof_loop_join_threshold": "0",  # DuckDB assumes that every Arrow stream is short enough for it.
            "disabled_optimizers": ",".join(disabled_optimizers),
        }
        if config.memory_limit:
            settings["memory_limit"] = f"{config.memory_limit}B"
        self._private_databases = DatabasePool()
        databases = databases or self._private_databases
        self._connection = databases.connect(context, self.thread_count, settings)
        self._batch_rows = config.batch_rows
        if not config.has_wide_rows:
            self._batch_rows = max(config.batch_rows, _DUCKDB_VECTOR_ROWS)
        self._views: dict[str, ArrowView] = {}

    def load_table(self, name: str, table: pa.Table) -> None:
        """Copy `table` into a temporary DuckDB table called `name`."""
        deque(self.run(f"CREATE TEMP TABLE {name} AS FROM _loading", {"_loading": table}, ()), maxlen=0)

    def run(self, sql: str, inputs: Mapping[str, pa.Table], columns: Sequence[Column]) -> Generator[Batch]:
        """Run `sql` over `inputs`, by view name, and yield its non-empty result batches as `columns`.

        DuckDB works as the batches are consumed, so a large result is never in memory at once. All views are
        emptied when the generator ends. Raises `ExecutionError` if the statement fails.
        """
        for name, table in inputs.items():
            if name in self._views:
                self._views[name].set_table(table)
            else:
                self._views[name] = ArrowView(table)
                self._connection.register(name, self._views[name])
        try:
            if inputs and needs_statistics(sql):
                sql = self._copy_to_tables(sql, inputs)
            result = self._connection.sql(sql)
            if result is None:
                return
            for record_batch in result.to_arrow_reader(self._batch_rows):
                if record_batch.num_rows:
                    arrays = zip(columns, record_batch.columns, strict=False)
                    yield Batch(
                        {column: relabel_time_zones(array, column.type.arrow) for column, array in arrays},
                        record_batch.num_rows,
                    )
        except (*ERRORS, OSError, pa.ArrowException) as error:
            raise ExecutionError(_describe_failure(error)) from error
        finally:
            for view in self._views.values():
                view.set_table(_EMPTY_TABLE)

    def interrupt(self) -> None:
        """Cancel the running statement. This may be called from any thread."""
        self._connection.interrupt()

    def close(self) -> None:
        self._connection.close()
        self._private_databases.close()

    def _copy_to_tables(self, sql: str, view_names: Iterable[str]) -> str:
        """Copy each of `view_names` into a temporary table, and return `sql` rewritten to read those tables.

        Tables have the statistics that Arrow views lack.
        """
        for name in view_names:
            self._connection.execute(f"CREATE OR REPLACE TEMP TABLE {name}_copy AS FROM {name}")
            sql = re.sub(rf"\bFROM {name}\b", f"FROM {name}_copy", sql)
        return sql


def _describe_failure(error: Exception) -> str:
    """Return the user's message for `error`, without the traceback and prefixes that DuckDB adds for a UDF.

    An out-of-memory error is replaced by advice on `memory_limit`.
    """
    if "Out of Memory Error" in str(error):
        return "DuckDB needs more than the memory limit. Raise memory_limit, or narrow joins and windows."
    return (
        get_error_message(error)
        .split("\n\nAt:\n")[0]
        .removeprefix("Python exception occurred while executing the UDF: ")
        .removeprefix("ExecutionError: ")
    )
