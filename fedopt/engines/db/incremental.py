"""The MIG that maintains any statement incrementally, by evaluating it again on the groups that changed."""

from collections.abc import Iterable, Sequence

import numpy as np

from fedopt.engines.base import OperatorContext
from fedopt.engines.db.fragment_sql import FragmentSql
from fedopt.engines.db.statement_executor import StatementExecutor
from fedopt.execution.batch import Batch, Integers
from fedopt.plan.physical.fragments import Fragment
from fedopt.state.changelog import INSERTION, RETRACTION, add_weights, consolidate_changes, get_weights
from fedopt.state.incremental_operator import KeyedIncrementalOperator
from fedopt.state.keyed_multiset import KeyedMultiset


class IncrementalMig(KeyedIncrementalOperator):
    """Stores its inputs by group, and emits the difference between a touched group's old and new results.

    It stores the results too, because DuckDB might round a sum or break a tie differently a second time.
    """

    uses_external_threads = True

    def __init__(self, fragment: Fragment, context: OperatorContext) -> None:
        self._sql = FragmentSql(fragment)
        self._executor = StatementExecutor(fragment, context, self._sql.stream_views, self._sql.table_views)
        super().__init__(fragment.root, self._executor.input_edges)
        self.thread_count = self._executor.thread_count
        self._stage = fragment.root
        self._input_rows = [
            KeyedMultiset(edge.column_mapping, supports_retraction=edge.node.emits_retractions)
            for edge in self.inputs
        ]
        self._results = KeyedMultiset(fragment.root.columns, supports_retraction=False)
        self.states = [*self._input_rows, self._results]

    def process_mini_batch(self, batches_by_port: Sequence[Sequence[Batch]]) -> Iterable[Batch]:
        """Update the stored inputs, and run the statement again on all rows of the groups that changed.

        Replace the stored results of those groups, and return the difference as a changelog.
        """
        changed_groups = []
        for input_rows, keys, batches in zip(
            self._input_rows, self.key_columns, batches_by_port, strict=True
        ):
            batch = consolidate_changes(*batches)
            group_ids = self.get_group_ids(batch, keys)
            input_rows.apply_changes(group_ids, batch, get_weights(batch))
            changed_groups.append(group_ids)
        touched_groups = self.collect_touched_groups(*changed_groups)
        if not len(touched_groups):
            return ()
        changes = [add_weights(_gather_groups(self._results, touched_groups), RETRACTION)]
        self._results.clear(touched_groups)
        group_rows = [[_gather_groups(input_rows, touched_groups)] for input_rows in self._input_rows]
        for batch in self._executor.execute(self._sql.render(), group_rows, self._sql.columns):
            self._results.apply_changes(
                self.get_group_ids(batch, self._stage.partition_keys.result), batch, get_weights(batch)
            )
            changes.append(add_weights(batch.project(self._results.columns), INSERTION))
        return (consolidate_changes(*changes).project(self._stage.columns),)

    def interrupt(self) -> None:
        self._executor.interrupt()

    def close(self) -> None:
        self._executor.close()


def _gather_groups(multiset: KeyedMultiset, group_ids: Integers) -> Batch:
    """Return the rows of `group_ids` in `multiset` in order of arrival, which is the quickest to gather."""
    entry_ids, _ = multiset.get_entries(group_ids)
    return multiset.take(np.sort(entry_ids))
