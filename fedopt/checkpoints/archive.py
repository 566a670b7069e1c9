"""The checkpoint file format: a ZIP archive, whose members have checksums.

| Member       | Content                                                                         |
|--------------|---------------------------------------------------------------------------------|
| `version`    | `FORMAT_VERSION`                                                                |
| `plan.json`  | The plan objects, the fragments, then the queries that use each session context |
| `state.json` | Source and operator snapshots, watermarks, and a record for each query          |
| `2`, `3`, …  | The arrays that `state.json` refers to, as `.npy` or Arrow IPC                  |
"""

import io
import json
import zipfile
from collections.abc import Sequence
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from fedopt.checkpoints.checkpoint import Checkpoint, QueryCheckpoint, QueryFingerprint
from fedopt.checkpoints.codec import Blob, CheckpointDecoder, CheckpointEncoder
from fedopt.checkpoints.migrations import migrate_format_1
from fedopt.common.duckdb_connection import DEFAULT_CONTEXT, SessionContext
from fedopt.common.stored_schema import resolve_stored_tag

FORMAT_VERSION = 3

_QUERY_RECORD = resolve_stored_tag("Entry")
_PLACEHOLDER_CONTEXT = SessionContext(macros=(("", "SELECT 1"),))
"""Replaces the session context of a stored query that is not being run."""

type QueryContexts = Sequence[tuple[QueryFingerprint, SessionContext]]
"""The fingerprint and session context of each query that is about to run."""


class NewerFormatError(Exception):
    """The archive was written by a newer fedopt. The only argument is its format version."""


class _EncodedPlan(NamedTuple):
    roots: list[object]
    encoder: CheckpointEncoder
    json_text: str


class ArchiveWriter:
    """Writes the checkpoints of one run. It caches the encoded plan, which rarely changes."""

    def __init__(self) -> None:
        self._cached_plan: _EncodedPlan | None = None

    def write(self, file: BinaryIO, checkpoint: Checkpoint) -> None:
        """Write `checkpoint` to `file` in the current format."""
        plan = self._encode_plan(checkpoint)
        plan_object_count = len(plan.encoder.objects)
        queries = {
            name: {key: getattr(query, field_name) for field_name, key in _QUERY_RECORD.keys.items()}
            for name, query in checkpoint.queries.items()
        }
        sections = {
            "inputs": checkpoint.source_histories,
            "operators": checkpoint.operator_snapshots,
            "marks": checkpoint.watermarks,
            "queries": queries,
        }
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("version", str(FORMAT_VERSION))
            archive.writestr("plan.json", plan.json_text)
            store_blob = partial(_write_blob, archive)
            state = {key: plan.encoder.encode(section, store_blob) for key, section in sections.items()}
            assert len(plan.encoder.objects) == plan_object_count, (
                "State refers to an object outside the plan."
            )
            archive.writestr("state.json", json.dumps(state))

    def _encode_plan(self, checkpoint: Checkpoint) -> _EncodedPlan:
        """Encode the fragments, logical plans and output edges of `checkpoint` as `plan.json`.

        The cached result is returned if the previous call encoded the identical objects.
        """
        roots: list[object] = list(checkpoint.fragments)
        for query in checkpoint.queries.values():
            roots += [query.logical_plan, *query.output_edges]
        if self._cached_plan and list(map(id, self._cached_plan.roots)) == list(map(id, roots)):
            return self._cached_plan

        fingerprints_by_context: dict[SessionContext, list[QueryFingerprint]] = {}
        for query in checkpoint.queries.values():
            if query.logical_plan.context != DEFAULT_CONTEXT:
                fingerprints_by_context.setdefault(query.logical_plan.context, []).append(query.fingerprint)
        encoder = CheckpointEncoder(contexts=list(fingerprints_by_context))
        fragments = encoder.encode(roots)[: len(checkpoint.fragments)]
        json_text = json.dumps([encoder.objects, fragments, *fingerprints_by_context.values()])
        self._cached_plan = _EncodedPlan(roots, encoder, json_text)
        return self._cached_plan


def read_archive(file: BinaryIO, query_contexts: QueryContexts, *, with_operators: bool) -> Checkpoint:
    """Read a checkpoint of any format version. Operator state is loaded only if `with_operators`.

    `query_contexts` supply the UDFs of the stored plans, by query fingerprint. Raises `NewerFormatError`, or
    an arbitrary exception if the archive is damaged.
    """
    with zipfile.ZipFile(file) as archive:
        version = int(archive.read("version"))
        if version > FORMAT_VERSION:
            raise NewerFormatError(version)
        objects, encoded_plan, *fingerprint_groups = json.loads(archive.read("plan.json"))
        # Format 1 lists no fingerprints, and has at most one context.
        contexts = [_resolve_context(group, query_contexts) for group in fingerprint_groups or [[]]]
        decoder = CheckpointDecoder(objects, contexts, partial(_read_blob, archive))
        encoded_state = json.loads(archive.read("state.json"))
        if not with_operators:
            del encoded_state["operators"]
        state = {key: decoder.decode(section) for key, section in encoded_state.items()}
        fragments = decoder.decode(encoded_plan)
    if version == 1:
        fragments, state = migrate_format_1(fragments, state)
    queries = {name: _parse_query_record(record) for name, record in state["queries"].items()}
    return Checkpoint(fragments, queries, state["inputs"], state.get("operators", {}), state["marks"])


def _parse_query_record(record: dict[str, Any]) -> QueryCheckpoint:
    """Convert a decoded query `record`, which has stored keys, to a `QueryCheckpoint`."""
    record = record | {"identity": QueryFingerprint(*record["identity"])}
    return QueryCheckpoint(**{_QUERY_RECORD.get_field_name(key): value for key, value in record.items()})


def _resolve_context(
    stored_fingerprints: Sequence[Sequence[str]], query_contexts: QueryContexts
) -> SessionContext:
    """Return the context in `query_contexts` whose query matches one of `stored_fingerprints`.

    Without a match, return the first non-default context, or else `_PLACEHOLDER_CONTEXT`.
    """
    for fingerprint, context in query_contexts:
        if any(fingerprint.matches(QueryFingerprint(*hashes)) for hashes in stored_fingerprints):
            return context
    # A query that is being upgraded has another fingerprint than the stored query that it replaces.
    for _, context in query_contexts:
        if context != DEFAULT_CONTEXT:
            return context
    return _PLACEHOLDER_CONTEXT


def _write_blob(archive: zipfile.ZipFile, blob: Blob) -> int:
    """Add `blob` as a new member, and return the index that is its name."""
    index = len(archive.filelist)
    with archive.open(str(index), "w", force_zip64=True) as member:
        if isinstance(blob, np.ndarray):
            np.save(member, blob, allow_pickle=False)
        else:
            with pa.ipc.new_stream(member, blob.schema) as writer:
                writer.write_batch(blob)
    return index


def _read_blob(archive: zipfile.ZipFile, index: int) -> Blob:
    """Return the NumPy array or Arrow record batch in the `archive` member named `index`."""
    data = archive.read(str(index))
    if data.startswith(np.lib.format.MAGIC_PREFIX):
        return np.load(io.BytesIO(data), allow_pickle=False)
    return pa.ipc.open_stream(data).read_next_batch()
