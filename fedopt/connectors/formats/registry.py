"""Finds formats by name, file extension or content. Plug-ins use the entry point group `fedopt.formats`."""

import functools
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import cast

from fedopt.connectors.file_system import FileSystem, get_codec
from fedopt.connectors.formats.base import MAGIC_BYTE_COUNT, FileFormat, Format
from fedopt.connectors.options import ConnectorOptions
from fedopt.connectors.plugin_registry import PluginRegistry
from fedopt.errors import OptionError

_BUILTIN_FORMATS = {
    "csv": "fedopt.connectors.formats.builtin:CsvFormat",
    "tsv": "fedopt.connectors.formats.builtin:TsvFormat",
    "jsonl": "fedopt.connectors.formats.builtin:JsonLinesFormat",
    "parquet": "fedopt.connectors.formats.builtin:ParquetFormat",
    "arrow": "fedopt.connectors.formats.builtin:ArrowFormat",
    "table": "fedopt.connectors.formats.builtin:AlignedTableFormat",
    "raw": "fedopt.connectors.formats.builtin:RawKeyFormat",
}
_ROTATION_SUFFIX = re.compile(r"(?:[._-]\d+)+$")

FORMATS = PluginRegistry("fedopt.formats", Format, _BUILTIN_FORMATS)


def register_format(new_format: Format) -> None:
    """Make `new_format` available to all tables of this process, as an entry point would.

    Raise `OptionError` if it is not a `Format`, or if its name or extensions are invalid.
    """
    if not isinstance(new_format, Format):
        raise OptionError(f"new_format must be an instance of Format, not {new_format!r}.")
    _validate_names(new_format)
    FORMATS.register(new_format.name, new_format)
    _load_plugin_formats.cache_clear()


def _validate_names(plugin: Format) -> None:
    """Raise `OptionError` unless the name of `plugin` is lower-case, and its extensions too, without dots."""
    class_name = type(plugin).__name__
    name = getattr(plugin, "name", None)
    if not isinstance(name, str) or not name or name != name.lower():
        raise OptionError(f"{class_name}.name must be a string in lower case, not {name!r}.")
    extensions = plugin.extensions
    if isinstance(extensions, str) or any("." in text or text != text.lower() for text in extensions):
        raise OptionError(
            f"{class_name}.extensions must be a tuple of lower-case strings without dots, not {extensions!r}."
        )


def iter_formats() -> Iterator[Format]:
    """Yield all formats, the built-in ones first. Plug-ins are loaded only if the iteration reaches them."""
    yield from filter(None, map(FORMATS.find, _BUILTIN_FORMATS))
    yield from _load_plugin_formats()


@functools.cache
def _load_plugin_formats() -> tuple[Format, ...]:
    """Return the formats that are not built in, skipping with a warning each plug-in that is invalid.

    The result is cached, since scanning the entry points is slow.
    """
    formats = []
    for name in FORMATS.list_names():
        if FORMATS.is_builtin(name):
            continue
        try:
            if plugin := FORMATS.find(name):
                _validate_names(plugin)
                formats.append(plugin)
        except OptionError as error:  # A broken plug-in must not stop tables that do not use it.
            logging.getLogger("fedopt").warning(str(error))
    return tuple(formats)


def find_format(name: str) -> Format | None:
    """Return the format that has `name` as its name or as an extension, ignoring case, or None."""
    for candidate in iter_formats():
        if name.lower() in (candidate.name, *candidate.extensions):
            return candidate
    return None


def list_format_names(capability: Callable[..., Format]) -> list[str]:
    """Return the names and aliases of the formats that are instances of the class `capability`."""
    names: list[str] = []
    for candidate in iter_formats():
        if isinstance(candidate, cast(type, capability)):
            names += [candidate.name, *candidate.extensions]
    return list(dict.fromkeys(names))


def get_format_option[F: Format](
    options: ConnectorOptions, key: str, capability: Callable[..., F]
) -> F | None:
    """Return the format that the option `key` names, or None if it is not set.

    Raise `OptionError` unless it is an instance of the class `capability`. That is typed as a callable,
    because `type[F]` excludes abstract classes.
    """
    if key not in options.values:
        return None
    named_format = find_format(options.values[key])
    if not isinstance(named_format, cast(type, capability)):
        raise options.create_value_error(key, "one of " + ", ".join(map(repr, list_format_names(capability))))
    return cast(F, named_format)


def list_format_options(
    options: ConnectorOptions, get_option_names: Callable[[Format], Iterable[str]]
) -> list[str]:
    """Return the distinct format-specific option names that a table with `options` may set.

    `get_option_names` returns those of one format. It is applied to all built-in formats, since a bound file
    may be in any of them, and to those that the options `format`, `value.format` and `path` select.
    """
    candidates = [find_format(name) for name in _BUILTIN_FORMATS]
    for key in ("format", "value.format"):
        if key in options.values:
            candidates.append(find_format(options.values[key]))
    if "path" in options.values:
        candidates.append(get_format_for_path(Path(options.values["path"])))
    names: list[str] = []
    for candidate in filter(None, candidates):
        names += get_option_names(candidate)
    return list(dict.fromkeys(names))


def get_format_for_path(path: Path) -> Format | None:
    """Return the format that the extension of `path` names, or None if no format has that extension.

    Compression and rotation suffixes are ignored, as in `app.jsonl.1.gz`.
    """
    name = _ROTATION_SUFFIX.sub("", path.stem if get_codec(path) else path.name)
    stem, _, extension = name.lower().rpartition(".")
    if stem:
        for candidate in iter_formats():
            if extension in candidate.extensions:
                return candidate
    return None


def detect_file_format(path: Path, file_system: FileSystem) -> FileFormat | None:
    """Return the format that the magic bytes of the regular file `path` identify, if any."""
    with file_system.open_input_file(path) as file:
        head = file.read_at(MAGIC_BYTE_COUNT, 0)
        tail = file.read_at(MAGIC_BYTE_COUNT, max(file.size() - MAGIC_BYTE_COUNT, 0))
    for candidate in iter_formats():
        if isinstance(candidate, FileFormat) and candidate.matches_content(head, tail):
            return candidate
    return None
