"""The interfaces between a format's decoders and the unbounded sources that hold them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import pyarrow as pa

from fedopt.connectors.casting.schema_adapter import scatter_values
from fedopt.connectors.source import FieldPath
from fedopt.connectors.source_batch import ProvenanceSpan, RowError, RowProvenance, SourceBatch
from fedopt.connectors.unbounded.field_monitor import RecordShapes
from fedopt.connectors.unbounded.provisional_types import ProvisionalType
from fedopt.execution.batch import Integers, find_true_rows


@dataclass(frozen=True)
class InferredSchema:
    """What a decoder has learned from the first records of an unbounded input."""

    schema: pa.Schema
    observed_names: Collection[str]
    """The columns that occurred. The source reports a declared column that never does."""
    provisional_types: Mapping[str, ProvisionalType] = field(default_factory=dict)
    """The columns whose type later rows may contradict."""
    untyped_paths: Sequence[FieldPath] = ()


class DecodedRows(NamedTuple):
    """Rows with their errors and provenance."""

    batch: SourceBatch
    shapes: RecordShapes | None = None
    """The fields of the records, if these can differ from the inferred schema."""


class MessageBatch(Protocol):
    """Consecutive messages of any transport."""

    def __len__(self) -> int: ...

    @property
    def joined_values(self) -> bytes:
        """The values, each followed by a line feed. That of a tombstone is empty."""

    def list_values(self) -> list[bytes | None]:
        """Return the values, with None for a tombstone."""

    def format_locations(self, indices: Sequence[int]) -> list[str]:
        """Return a location for error messages for each of the messages at `indices`."""


class DecodedMessages(NamedTuple):
    """The rows of a range of a `MessageBatch`. A message may give any number of rows."""

    rows: DecodedRows
    message_range: range
    message_indices: Integers | None = None
    """For each row, the index of its message within `message_range`. None if each message gave one row."""


class EmptyMessageResult(NamedTuple):
    """How to represent a message that has a value but gave no row."""

    needs_row: bool
    """Whether it becomes a row of NULLs. Otherwise it is skipped."""
    error: RowError | None = None


class MessageDecoder(ABC):
    """Decodes the values of the messages of one table. The source handles keys, tombstones and metadata."""

    def has_rows(self, messages: MessageBatch) -> bool:
        """Return whether `messages` hold at least one row from which `infer_schema` can infer the columns."""
        return len(messages) > 0

    def check_sample(self, messages: MessageBatch) -> None:  # noqa: B027
        """Raise `InputError` if `messages`, which are typical of the input, are in another format."""

    @abstractmethod
    def infer_schema(self, messages: MessageBatch, declared: pa.Schema) -> InferredSchema:
        """Infer the columns from the sample `messages`, which may be empty.

        It is called once, before `decode`.
        """

    @abstractmethod
    def decode(self, messages: MessageBatch, schema: pa.Schema) -> Iterator[DecodedMessages]:
        """Yield the columns of `schema`, for ranges that cover `messages` in order.

        A tombstone gives no row.
        """

    def classify_empty_message(self, value: bytes) -> EmptyMessageResult:
        """Return whether a message for which `decode` gave no row is skipped or becomes a row of NULLs.

        `value` is its payload. The result may carry an error for that row. By default, the message is
        skipped.
        """
        return EmptyMessageResult(needs_row=False)

    def estimate_work(self, schema: pa.Schema) -> dict[str, float]:
        """Return the work units for decoding the columns of `schema` from one message."""
        return {}


class PaddedProvenance(RowProvenance):
    """The provenance of decoded rows among which a source has inserted others, such as tombstones."""

    @abstractmethod
    def get_decoded_span(self, start: int, stop: int) -> ProvenanceSpan | None:
        """Map the rows in `range(start, stop)` to a span of the decoder's provenance, without inserted rows.

        Return None if the source inserted all of them, as it does for tombstones.
        """


class DecodedKeys(NamedTuple):
    """The columns of a primary key, and the errors by row."""

    columns: list[pa.Array]
    """One array for each column of the primary key."""
    errors: dict[int, RowError]


_MISSING_KEY = RowError("the message has no key, and no primary key in its value")


class KeyDecoder(ABC):
    """Decodes message keys into the columns of a primary key, `schema`."""

    def __init__(self, schema: pa.Schema) -> None:
        self.schema = schema

    def decode_keys(self, keys: pa.Array) -> DecodedKeys:
        """Decode the binary `keys` into the primary-key columns, one row per key.

        An invalid key gets a row error, and so does a NULL, which stands for a message without a key.
        """
        columns, errors = self._decode_rows(self._decode_non_null, keys, find_true_rows(keys.is_valid()))
        return DecodedKeys(
            columns, errors | dict.fromkeys(find_true_rows(keys.is_null()).tolist(), _MISSING_KEY)
        )

    @abstractmethod
    def _decode_non_null(self, keys: pa.Array) -> DecodedKeys:
        """Decode the binary `keys`, which are not empty and have no NULL, into one row per key."""

    def _decode_rows(
        self, decode: Callable[[pa.Array], DecodedKeys], keys: pa.Array, rows: Integers
    ) -> DecodedKeys:
        """Apply `decode` to the `keys` at the indices `rows`, and return one row per key, NULL elsewhere."""
        if not len(rows):
            return DecodedKeys([pa.nulls(len(keys), column.type) for column in self.schema], {})
        if len(rows) == len(keys):
            return decode(keys)
        columns, errors = decode(keys.take(rows))
        columns = [scatter_values(column, rows, len(keys)) for column in columns]
        return DecodedKeys(columns, {int(rows[row]): error for row, error in errors.items()})
