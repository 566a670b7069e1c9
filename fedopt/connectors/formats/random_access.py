"""Opens files for the formats that need random access."""

from pathlib import Path

import pyarrow as pa

from fedopt.connectors.file_system import FileSystem, get_codec


def open_decompressed(file_system: FileSystem, path: Path) -> pa.NativeFile:
    """Open `path` for random access. A compressed file is decompressed into memory."""
    file = file_system.open_input_file(path)
    codec = get_codec(path)
    if not codec:
        return file
    with file, pa.CompressedInputStream(file, codec) as stream:
        return pa.BufferReader(stream.read_buffer())
