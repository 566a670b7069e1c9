"""The base class of sources over files that a library decodes into Arrow record batches."""

import contextlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from fedopt.connectors.casting.schemas import merge_schemas, project_schema, resolve_schema
from fedopt.connectors.file_system import FileSet
from fedopt.connectors.formats.random_access import open_decompressed
from fedopt.connectors.input_errors import wrap_input_errors
from fedopt.connectors.options import ConnectorOptions
from fedopt.connectors.python.arrow_batches import cast_batches
from fedopt.connectors.scan import ScanRequest
from fedopt.connectors.source import FileSource, Sample
from fedopt.connectors.source_batch import SourceBatch


class ArrowFileSource(FileSource):
    """Files that may differ in their columns and types. A subclass only decodes one file."""

    def __init__(self, files: FileSet, declared: pa.Schema, options: ConnectorOptions) -> None:
        """The arguments are those of `FileFormat.open_files`. This opens each file to read its schema."""
        self.label = files.label
        self.options = options.source_options
        self.files = files.paths
        self._file_system = files.file_system
        file_schemas = map(self._read_schema, files.paths)
        self.schema = resolve_schema(self.label, declared, merge_schemas(self.label, file_schemas, declared))

    @abstractmethod
    def create_reader(self, file: pa.NativeFile) -> pa.RecordBatchReader:
        """Return a reader of all rows of `file`, which is decompressed and seekable. The caller closes it."""

    def sample(self, columns: Sequence[str]) -> Sample:
        return self._sample_first_rows(columns)

    def read_splits(self, splits: Sequence[Path], request: ScanRequest) -> Iterator[SourceBatch]:
        schema = project_schema(self.schema, request.columns)
        for path in splits:
            with self._open_reader(path) as reader:
                yield from cast_batches(str(path), reader, schema, self.options)

    def _read_schema(self, path: Path) -> pa.Schema:
        with self._open_reader(path) as reader:
            return reader.schema

    @contextlib.contextmanager
    def _open_reader(self, path: Path) -> Iterator[pa.RecordBatchReader]:
        """Yield a batch reader of the decompressed file `path`, converting read errors to `InputError`."""
        with wrap_input_errors(str(path)), open_decompressed(self._file_system, path) as file:
            yield self.create_reader(file)
