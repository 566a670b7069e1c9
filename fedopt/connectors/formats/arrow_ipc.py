"""The source of files in Arrow's IPC file format (Feather) or stream format."""

import pyarrow as pa

from fedopt.connectors.formats.arrow_files import ArrowFileSource

_FILE_FORMAT_MAGIC = b"ARROW1"


class IpcSource(ArrowFileSource):
    """Arrow IPC files, each in either of the two formats."""

    def create_reader(self, file: pa.NativeFile) -> pa.RecordBatchReader:
        """Return a reader of `file`: in the IPC file format if it has the magic bytes, else as a stream."""
        if file.read_at(len(_FILE_FORMAT_MAGIC), 0) != _FILE_FORMAT_MAGIC:
            file.seek(0)
            return pa.ipc.open_stream(file)
        file_reader = pa.ipc.open_file(file)
        batches = map(file_reader.get_batch, range(file_reader.num_record_batches))
        return pa.RecordBatchReader.from_batches(file_reader.schema, batches)
