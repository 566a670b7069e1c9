"""Reads text files as blocks, and indexes the blocks so that one can be found again."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import pyarrow as pa

from fedopt.connectors.casting.name_matching import normalize_identifier
from fedopt.connectors.file_system import FileIdentity, FileSystem, get_codec
from fedopt.connectors.formats.registry import get_format_for_path
from fedopt.connectors.formats.text.parser import TextParser, TextProvenance
from fedopt.connectors.formats.text.scanner import HEAD_BYTES, ScannerFactory
from fedopt.connectors.input_errors import wrap_input_errors
from fedopt.connectors.source_batch import RowProvenance
from fedopt.errors import InputError

_BLOCK_BYTES = 4 << 20
_COMPRESSION_MAGIC = {".gz": b"\x1f\x8b\x08", ".zst": b"\x28\xb5\x2f\xfd", ".lz4": b"\x04\x22\x4d\x18"}


class BlockKey(NamedTuple):
    """Identifies a block of one version of a file."""

    file: FileIdentity
    first_line: int
    length: int


class FileBlock(NamedTuple):
    """A block that has been read from a file."""

    key: BlockKey
    provenance: TextProvenance
    bytes_read: int
    """The stored bytes of all files that the scan has read so far."""


class BlockIndex(NamedTuple):
    """What scans have learned about some files."""

    parsers: Mapping[FileIdentity, TextParser]
    keys: Mapping[FileIdentity, Sequence[BlockKey]]
    """The blocks of each file that was scanned to its end."""


class BlockReader:
    """Scans files of one format, extending a copy of `index` with what it learns."""

    def __init__(
        self, file_system: FileSystem, create_scanner: ScannerFactory, index: BlockIndex | None = None
    ) -> None:
        self._file_system = file_system
        self._create_scanner = create_scanner
        self._parsers = dict(index.parsers) if index else {}
        self._keys = dict(index.keys) if index else {}

    def copy_index(self) -> BlockIndex:
        """Return a read-only snapshot of the parsers and block keys that scans have recorded, by file."""
        return BlockIndex(MappingProxyType(dict(self._parsers)), MappingProxyType(dict(self._keys)))

    def get_block_keys(self, file: FileIdentity) -> Sequence[BlockKey] | None:
        """Return the keys of all blocks of `file`, or None if it has not been scanned to its end."""
        return self._keys.get(file)

    def scan(self, paths: Sequence[Path]) -> Iterator[FileBlock]:
        """Yield the blocks of `paths` in order, adding each file's parser and block keys to the index.

        Raise `InputError` if a file cannot be read, or if `_check_related` rejects two consecutive files.
        """
        finished_bytes = 0
        previous_file = None
        for path in paths:
            file = self._file_system.get_identity(path)
            previous_parser = self._parsers[previous_file] if previous_file else None
            keys: list[BlockKey] = []
            with self._open_file(path) as stream:
                for block in self._scan_file(file, stream, previous_parser):
                    if not keys and previous_file and previous_parser:
                        _check_related(previous_parser, previous_file.path, block.provenance.parser, path)
                    keys.append(block.key)
                    yield block._replace(bytes_read=finished_bytes + block.bytes_read)
            self._keys[file] = tuple(keys)
            finished_bytes += file.size
            if file in self._parsers:
                previous_file = file

    def find_parser(self, path: Path) -> TextParser | None:
        """Return the parser of `path`, reading its first block if necessary, or None if it is blank."""
        file = self._file_system.get_identity(path)
        if file not in self._parsers:
            next(self.scan([path]), None)
        return self._parsers.get(file)

    def list_lazy_blocks(self, file: FileIdentity) -> list[LazyProvenance]:
        """Return the blocks of an indexed `file` without reading them.

        They keep the file open, since it may be renamed or appended to before one of them is read.
        """
        stream = self._open_file(file.path)
        locator = _BlockLocator(lambda: self._scan_file(file, stream.get_stream(0, file.size)))
        return [LazyProvenance(key, locator) for key in self._keys[file]]

    def _open_file(self, path: Path) -> pa.NativeFile:
        with wrap_input_errors(str(path)):
            return self._file_system.open_input_file(path)

    def _scan_file(
        self, file: FileIdentity, stream: pa.NativeFile, previous_parser: TextParser | None = None
    ) -> Iterator[FileBlock]:
        """Yield the blocks of `file`, read from `stream`, and record the parser of `file` in the index.

        `bytes_read` counts the stored bytes of this file only. `previous_parser` is that of the preceding
        file, which is reused if the headers are equal.
        """
        scanner = self._create_scanner(
            str(file.path), parser=self._parsers.get(file), previous_parser=previous_parser
        )
        for data in _read_chunks(file.path, stream):
            offset = stream.tell() if stream.seekable() else 0
            for parser, block in scanner.scan(data, is_last=not data):
                self._parsers[file] = parser
                key = BlockKey(file, block.first_line, len(block.data))
                yield FileBlock(key, TextProvenance(parser, block), offset)


class _BlockLocator:
    """Finds blocks of one file. It continues its last scan if it can, since a compressed file cannot seek."""

    def __init__(self, start_scan: Callable[[], Iterator[FileBlock]]) -> None:
        self._start_scan = start_scan
        self._remaining_blocks: Iterator[FileBlock] = iter(())
        self._last_key: BlockKey | None = None
        self._lock = threading.Lock()

    def find_block(self, key: BlockKey) -> TextProvenance:
        """Read the block `key`, rescanning from the start of the file unless it follows the last one found.

        Thread-safe. Raise `InputError` if the file no longer has that block.
        """
        with self._lock:
            if not self._last_key or self._last_key.first_line >= key.first_line:
                self._remaining_blocks = self._start_scan()
            self._last_key = key
            for block in self._remaining_blocks:
                if block.key == key:
                    return block.provenance
        raise InputError(f"{key.file.path} changed while it was being read.")


@dataclass(frozen=True)
class LazyProvenance(RowProvenance):
    """The provenance of a block whose columns are cached. The block is read only to report a row."""

    key: BlockKey
    locator: _BlockLocator

    @cached_property
    def provenance(self) -> TextProvenance:
        """The block and its parser. The first access reads the block from its file."""
        return self.locator.find_block(self.key)

    def get_locations(self, rows: Sequence[int]) -> list[str]:
        return self.provenance.get_locations(rows)

    def get_raw_rows(self, rows: Sequence[int]) -> list[bytes]:
        return self.provenance.get_raw_rows(rows)


def _check_related(first: TextParser, first_path: Path, second: TextParser, second_path: Path) -> None:
    """Raise `InputError` if the files of the parsers `first` and `second` do not look like one table.

    Any text parses as CSV, so unless both paths have the extension of a format, the files must both be JSON
    or both not, and their headers must share a column.
    """
    if get_format_for_path(first_path) and get_format_for_path(second_path):
        return
    if first.has_json_records == second.has_json_records:
        first_names = set(map(normalize_identifier, first.get_header()))
        if not first_names or not first_names.isdisjoint(map(normalize_identifier, second.get_header())):
            return
    raise InputError(
        f"{first_path} and {second_path} have no column in common, or differ in format."
        " Move the one that is not data, or select the files with a glob."
    )


def _read_chunks(path: Path, file: pa.NativeFile) -> Iterator[bytes]:
    """Yield the decompressed bytes of `file` in chunks, and then an empty chunk to signal the end.

    Raise `InputError` if the data is compressed but the extension of `path` does not say so.
    """
    with wrap_input_errors(str(path)), pa.input_stream(file, get_codec(path)) as stream:
        data = stream.read(HEAD_BYTES)
        for extension, magic in _COMPRESSION_MAGIC.items():
            if data.startswith(magic):
                raise InputError(
                    f"{path} holds compressed data. Decompress it, or end its name in {extension}."
                )
        while data:
            yield data
            data = stream.read(_BLOCK_BYTES)
        yield b""
