"""Samples ranges of whole lines from text files without reading the files whole."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fedopt.connectors.batch_utils import get_sample_run_fractions
from fedopt.connectors.file_system import FileSystem, get_codec
from fedopt.connectors.formats.text.blocks import find_last_line_end
from fedopt.connectors.input_errors import wrap_input_errors

_MAX_COMPRESSED_BYTES = 8 << 20
"""A compressed file can be read only from its start, so above this size only its start is sampled."""
_MAX_DECOMPRESSED_BYTES = 16 * _MAX_COMPRESSED_BYTES
_MIN_PREFIX_BYTES = 1 << 20


class SampledRange(NamedTuple):
    """Whole lines from somewhere in the file `path`."""

    path: Path
    lines: bytes


class ByteSamples(NamedTuple):
    """Byte ranges from some files, and the size that they stand for."""

    ranges: list[SampledRange]
    total_bytes: int
    """The size of all files after decompression, which may be an estimate."""


def sample_byte_ranges(file_system: FileSystem, paths: Sequence[Path], length: int) -> ByteSamples | None:
    """Return ranges of whole lines, each of at most `length` bytes, spread over the files `paths`.

    Return None if more than a quarter of the ranges would come from the start of one large compressed file.
    """
    sizes = np.array([file_system.get_identity(path).size for path in paths])
    ends = np.cumsum(sizes)
    target_offsets = np.array(get_sample_run_fractions()) * (ends[-1] - 1)
    target_files = ends.searchsorted(target_offsets, side="right")
    file_indices = np.unique(target_files)
    is_large = sizes[file_indices].sum() > _MAX_COMPRESSED_BYTES
    ranges = []
    compression_ratios = []
    for index in file_indices.tolist():
        path = paths[index]
        fractions = 1 - (ends[index] - target_offsets[target_files == index]) / sizes[index]
        codec = get_codec(path)
        if codec and is_large and len(fractions) > len(target_offsets) // 4:
            return None
        with wrap_input_errors(str(path)), file_system.open_input_file(path) as file:
            text = file
            stored_bytes = int(sizes[index])
            if codec:
                prefix_bytes = max(len(fractions) * length, _MIN_PREFIX_BYTES)
                with pa.input_stream(file, codec) as stream:
                    text = pa.BufferReader(
                        stream.read_buffer(prefix_bytes if is_large else _MAX_DECOMPRESSED_BYTES)
                    )
                    stored_bytes = file.tell()
            compression_ratios.append(text.size() / stored_bytes)
            for fraction in fractions:
                data = text.read_at(length, int(fraction * max(text.size() - length, 0)))
                lines = data[data.find(b"\n") + 1 : find_last_line_end(data)]
                if lines:
                    ranges.append(SampledRange(path, lines))
    return ByteSamples(ranges, int(ends[-1] * np.mean(compression_ratios)))
