"""The catalog's record of one input, and of its partitions at other sites."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import pyarrow as pa

from fedopt.catalog.identifiers import to_identifier
from fedopt.connectors import Source
from fedopt.errors import InputError
from fedopt.plan.table_descriptor import TableDescriptor


class InputPartition(NamedTuple):
    """The rows of an input that one site reads."""

    name: str
    """The `Scan.source` that reads this partition. It is the input's name if there is only one."""
    site: str
    source: Source | None
    """None if the partition is declared only by `row_count` or `byte_count`."""
    row_count: float | None = None
    byte_count: float | None = None


@dataclass(frozen=True)
class CatalogEntry:
    """An input that a script has referenced."""

    descriptor: TableDescriptor
    source: Source | None
    """The source that planning samples. None if the input has declared columns and no data."""
    partitions: Sequence[InputPartition] = ()
    """Empty if this process reads the input."""
    read_types: Mapping[str, pa.DataType] | None = None
    """The columns that the bound queries read, or None if no bound query scans the input."""

    @property
    def name(self) -> str:
        return self.descriptor.name

    @property
    def schema(self) -> pa.Schema:
        """The schema of `source`, or the declared schema if the input has no data."""
        return self.source.schema if self.source else self.descriptor.declared_schema

    def find_partition(self, name: str) -> InputPartition | None:
        """Return the partition named `name`, ignoring case, or None."""
        for partition in self.partitions:
            if to_identifier(partition.name) == to_identifier(name):
                return partition
        return None


class RemoteInputResolver(Protocol):
    """Finds the inputs that other sites read."""

    @property
    def table_names(self) -> Sequence[str]:
        """The tables that a script may reference without declaring them."""

    def resolve(self, descriptor: TableDescriptor, value: object) -> CatalogEntry | None:
        """Return the entry for `descriptor`, or None if this process has to read the input.

        `value` is what `inputs=` binds to the name, or None.
        """


def create_unbound_error(name: str) -> InputError:
    """Return the error for the input `name`, to which no data is bound."""
    return InputError(
        f"{name} has no data. Bind it with inputs= or --input {name}=PATH, or give it a path option."
    )
