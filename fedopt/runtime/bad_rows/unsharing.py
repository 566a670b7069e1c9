"""Separates queries that a stored plan lets share a scan, once `rejects` makes them accept different rows."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fedopt.checkpoints.checkpoint import Checkpoint
from fedopt.checkpoints.codec import Blob, CheckpointDecoder, CheckpointEncoder
from fedopt.common.duckdb_connection import DEFAULT_CONTEXT
from fedopt.plan.expressions import to_sql
from fedopt.plan.nodes import Scan, collect_scans
from fedopt.plan.physical.job_graph import JobGraph, reuse_fragments
from fedopt.plan.physical.stages import Edge
from fedopt.plan.row_checks import PlanRoot, RowChecks
from fedopt.runtime.dataflow import Dataflow
from fedopt.runtime.query_execution import QueryExecution


class _CompatibleGroup(NamedTuple):
    """Queries that reject the same rows of every scan that they share."""

    rejection_rules: dict[Scan, Hashable]
    executions: list[QueryExecution]


def separate_queries(
    executions: Sequence[QueryExecution], dataflow: Dataflow, checkpoint: Checkpoint
) -> tuple[Dataflow, Checkpoint]:
    """Give each group of `executions` that rejects the same rows its own copy of its operators and state.

    Return the resulting dataflow and checkpoint, which are the arguments if there is only one group. Each
    execution outside the first group is restored from its copied record.
    """
    if len(executions) < 2:
        return dataflow, checkpoint
    first_group, *other_groups = _group_compatible_queries(executions, dataflow)
    if not other_groups:
        return dataflow, checkpoint
    merged = _select_group(checkpoint, first_group)
    used_names = {fragment.name for fragment in checkpoint.fragments}
    for group in other_groups:
        duplicate = _rename_fragments(_copy_checkpoint(_select_group(checkpoint, group)), used_names)
        used_names.update(fragment.name for fragment in duplicate.fragments)
        for execution in group.executions:
            execution.restore(duplicate.queries[execution.name])
        merged = _merge_checkpoints(merged, duplicate)
    output_edges = {name: record.output_edge for name, record in merged.queries.items() if record.output_edge}
    return replace(dataflow, job_graph=JobGraph(merged.fragments, output_edges)), merged


def _group_compatible_queries(
    executions: Sequence[QueryExecution], dataflow: Dataflow
) -> list[_CompatibleGroup]:
    """Assign each of `executions` to the first group whose rejection rules do not conflict with its own."""
    groups: list[_CompatibleGroup] = []
    for execution in executions:
        rules = _describe_rejection_rules(execution, dataflow)
        for group in groups:
            if all(group.rejection_rules.get(scan, rule) == rule for scan, rule in rules.items()):
                group.rejection_rules.update(rules)
                group.executions.append(execution)
                break
        else:
            groups.append(_CompatibleGroup(rules, [execution]))
    return groups


def _describe_rejection_rules(execution: QueryExecution, dataflow: Dataflow) -> dict[Scan, Hashable]:
    """Return, for each scan with `rejects` that feeds `execution`, a value that determines its bad rows."""
    query_scans = {scan.source.lower(): scan for scan in collect_scans(execution.query.root)}
    shared_scans: list[Scan] = []
    for edge in execution.record.output_edges:
        shared_scans += collect_scans(edge.node)
    rules: dict[Scan, Hashable] = {}
    for shared_scan in shared_scans:
        if not dataflow.sources[shared_scan.source].options.is_lenient:
            continue
        scan = query_scans[shared_scan.source.lower()]
        event_times = frozenset(
            (to_sql(time.value), time.guard and to_sql(time.guard), time.is_optional)
            for time in scan.event_times.values()
        )
        digest = RowChecks.derive(scan, PlanRoot.from_query(execution.query)).compute_digest(scan)
        rules[shared_scan] = (frozenset(scan.fields.values()), event_times, digest)
    return rules


def _select_group(checkpoint: Checkpoint, group: _CompatibleGroup) -> Checkpoint:
    """Return the part of `checkpoint` that the queries of `group` use."""
    return checkpoint.select_queries({execution.name: execution.record for execution in group.executions})


def _merge_checkpoints(first: Checkpoint, second: Checkpoint) -> Checkpoint:
    """Return the union of `first` and `second`, whose query and fragment names must be distinct."""
    return Checkpoint(
        [*first.fragments, *second.fragments],
        {**first.queries, **second.queries},
        {**first.source_histories, **second.source_histories},
        {**first.operator_snapshots, **second.operator_snapshots},
        {**first.watermarks, **second.watermarks},
    )


def _copy_checkpoint(checkpoint: Checkpoint) -> Checkpoint:
    """Return a copy that shares no node, column or mutable array with `checkpoint`."""
    blobs: list[Blob] = []

    def store_blob(blob: Blob) -> int:
        blobs.append(blob.copy() if isinstance(blob, np.ndarray) else blob)
        return len(blobs) - 1

    records = checkpoint.queries
    contexts = list({record.logical_plan.context for record in records.values()} - {DEFAULT_CONTEXT})
    plans = {
        name: [record.logical_plan, record.output_edge, record.draining_edge, record.buffered_results]
        for name, record in records.items()
    }
    encoder = CheckpointEncoder(contexts=contexts)
    encoded = encoder.encode([list(checkpoint.fragments), plans, checkpoint.operator_snapshots], store_blob)
    decoder = CheckpointDecoder(encoder.objects, contexts, blobs.__getitem__)
    fragments, plans, snapshots = decoder.decode(encoded)
    copied_records = {}
    for name, (logical_plan, output_edge, draining_edge, buffered_results) in plans.items():
        copied_records[name] = replace(
            records[name],
            logical_plan=logical_plan,
            output_edge=output_edge,
            draining_edge=draining_edge,
            buffered_results=buffered_results,
        )
    return Checkpoint(
        fragments,
        copied_records,
        copy.deepcopy(checkpoint.source_histories),
        snapshots,
        checkpoint.watermarks,
    )


def _rename_fragments(checkpoint: Checkpoint, used_names: set[str]) -> Checkpoint:
    """Return `checkpoint` with fragment names that are not in `used_names`."""
    renamed = reuse_fragments(JobGraph(checkpoint.fragments), (), used_names)
    new_names = {old.name: new.name for old, new in renamed.items()}
    new_roots = {old.root: new.root for old, new in renamed.items()}

    def rename_keys[T](values: Mapping[str, T]) -> dict[str, T]:
        return {new_names[name]: value for name, value in values.items()}

    def redirect_edge(edge: Edge | None) -> Edge | None:
        return replace(edge, producer=new_roots[edge.producer]) if edge else None

    records = {
        name: replace(
            record,
            output_edge=redirect_edge(record.output_edge),
            draining_edge=redirect_edge(record.draining_edge),
        )
        for name, record in checkpoint.queries.items()
    }
    return Checkpoint(
        list(renamed.values()),
        records,
        rename_keys(checkpoint.source_histories),
        rename_keys(checkpoint.operator_snapshots),
        rename_keys(checkpoint.watermarks),
    )
