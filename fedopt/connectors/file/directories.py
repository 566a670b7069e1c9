"""Traverses directories and globs. Unlike `glob` and `Path.rglob`, it reports what it cannot read.

Paths are strings here, because a tailed directory is traversed at every poll and `Path` is slow.
"""

# ruff: noqa: PTH112, PTH118, PTH120, PTH208

import fnmatch
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from fedopt.errors import InputError

_INCOMPLETE_SUFFIXES = (".tmp", ".part", ".partial", ".crdownload")
_SIDECAR_NAME = re.compile(
    r"(readme|licen[cs]e)(\.(md|rst|txt))?|thumbs\.db|desktop\.ini|~\$.*"
    r"|.*(:zone\.identifier|\.(crc|md5|sha1|sha256|sha512))|(md5|sha1|sha256|sha512)sums"
)
"""Documentation, checksums, and the metadata and lock files of Windows, in lower case."""
_BACKUP_SUFFIXES = (".bak", ".orig", "~")
_TEXT_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")
_WILDCARD = re.compile(r"[*?[]")


def is_glob(pattern: str) -> bool:
    return bool(_WILDCARD.search(pattern))


def is_hidden(name: str) -> bool:
    """Return whether `name` starts with `.`, or with `_` as in `_SUCCESS` but not the partition `_id=1`."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def find_entries(pattern: Path) -> list[os.DirEntry[str]]:
    """Return the non-directory entries under the directory `pattern`, recursively, or matching that glob.

    Each file appears once, whatever links lead to it. Raise `InputError` for an unreadable directory, for a
    Delta, Hudi or Iceberg table and, if `pattern` is a directory, for a backup copy.
    """
    if pattern.is_dir():
        entries = _remove_aliases(_match_glob(str(pattern), ("**",), set()))
        _reject_backups(entries)
    else:
        first_wildcard = next(index for index, component in enumerate(pattern.parts) if is_glob(component))
        root = Path(*pattern.parts[:first_wildcard])
        entries = _remove_aliases(_match_glob(str(root), pattern.parts[first_wildcard:], set()))
    _reject_table_formats(entries)
    return entries


type _ReachedEntry = tuple[os.DirEntry[str], bool]
"""An entry, and whether the traversal reached it through a symbolic link."""


def _scan_directory(directory: str) -> list[os.DirEntry[str]]:
    """Return the entries of `directory`, or [] if it does not exist. Raise `InputError` if unreadable."""
    try:
        with os.scandir(directory) as entries:
            return list(entries)
    except FileNotFoundError, NotADirectoryError:
        return []
    except OSError as error:
        raise InputError(f"Cannot read the directory {Path(directory)}: {error.strerror}.") from error


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link loop or an inaccessible target is reported as an unreadable file.
        return False


def _is_excluded(name: str) -> bool:
    """Return whether `name` is that of a hidden, incomplete (`.tmp`) or sidecar (`README`) file."""
    lower_name = name.lower()
    is_sidecar = bool(_SIDECAR_NAME.fullmatch(lower_name))
    return is_hidden(name) or lower_name.endswith(_INCOMPLETE_SUFFIXES) or is_sidecar


def _match_glob(
    directory: str, components: Sequence[str], ancestors: set[str], *, is_linked: bool = False
) -> Iterator[_ReachedEntry]:
    """Yield each file below `directory` that matches the glob's path `components`, with a link flag.

    The flag is whether the file was reached through a symbolic link, as `is_linked` is for `directory`.
    `ancestors` are the resolved directories that hold those links, and serve to detect link cycles.
    """
    component, remaining_components = components[0], components[1:]
    if remaining_components and not is_glob(component):
        yield from _match_glob(
            os.path.join(directory, component), remaining_components, ancestors, is_linked=is_linked
        )
        return
    entries = _scan_directory(directory)
    if component != "**":
        yield from _match_entries(entries, components, ancestors, is_linked=is_linked)
        return
    if remaining_components[1:]:
        yield from _match_glob(directory, remaining_components, ancestors, is_linked=is_linked)
    else:
        yield from _match_entries(entries, remaining_components or ("*",), ancestors, is_linked=is_linked)
    for entry in entries:
        if is_hidden(entry.name) or not _is_directory(entry):
            continue
        if not entry.is_symlink():
            yield from _match_glob(entry.path, components, ancestors, is_linked=is_linked)
            continue
        # A link to a directory that is being traversed is a cycle.
        target = os.path.realpath(entry.path)
        visited = ancestors | {os.path.realpath(directory)}
        if not any(Path(ancestor).is_relative_to(target) for ancestor in visited):
            yield from _match_glob(entry.path, components, visited, is_linked=True)


def _match_entries(
    entries: Iterable[os.DirEntry[str]], components: Sequence[str], ancestors: set[str], *, is_linked: bool
) -> Iterator[_ReachedEntry]:
    """Match `entries` against the glob component `components[0]`, and yield as `_match_glob` does.

    Files match only the last component. Matching directories are passed to `_match_glob`, with `ancestors`
    and `is_linked`. Names that start with `.` require a component that starts with `.` or `_`. Any other
    component that ends with `*` omits the `_is_excluded` names.
    """
    component, remaining_components = components[0], components[1:]
    matches = re.compile(fnmatch.translate(os.path.normcase(component))).match
    allows_hidden = component.startswith((".", "_"))
    # `*.csv` asks for `_1.csv`, and `*.tmp` for `a.tmp`, but `*` asks for neither.
    applies_exclusions = component.endswith("*") and not allows_hidden
    for entry in entries:
        if not matches(os.path.normcase(entry.name)) or (entry.name.startswith(".") and not allows_hidden):
            continue
        has_link = is_linked or entry.is_symlink()
        if not _is_directory(entry):
            if not remaining_components and not (applies_exclusions and _is_excluded(entry.name)):
                yield entry, has_link
        elif remaining_components and (allows_hidden or not is_hidden(entry.name)):
            yield from _match_glob(entry.path, remaining_components, ancestors, is_linked=has_link)


def _remove_aliases(reached_entries: Iterable[_ReachedEntry]) -> list[os.DirEntry[str]]:
    """Return one entry per resolved path, preferring one that was not reached through a link.

    Otherwise a link such as `latest` would duplicate rows.
    """
    entries: dict[str, os.DirEntry[str]] = {}
    linked_entries = []
    for entry, is_linked in reached_entries:
        if is_linked:
            linked_entries.append(entry)
        else:
            entries[entry.path] = entry
    if not linked_entries:
        return list(entries.values())
    by_target = {os.path.realpath(path): entry for path, entry in entries.items()}
    for entry in sorted(linked_entries, key=lambda entry: entry.path):
        by_target.setdefault(os.path.realpath(entry.path), entry)
    return list(by_target.values())


def _reject_backups(entries: Iterable[os.DirEntry[str]]) -> None:
    """Raise `InputError` for an entry that is named like a backup copy."""
    for entry in entries:
        if entry.name.endswith(_BACKUP_SUFFIXES):
            raise InputError(
                f"{Path(entry.path)} is named like a backup copy, which would duplicate rows."
                " Move it, or select the files with a glob."
            )


def _reject_table_formats(entries: Iterable[os.DirEntry[str]]) -> None:
    """Raise `InputError` if a non-text file of `entries` is below a Delta, Hudi or Iceberg table.

    The log of such a table determines which of its data files are current.
    """
    directories = {
        os.path.dirname(entry.path) for entry in entries if not entry.name.endswith(_TEXT_SUFFIXES)
    }
    checked: set[str] = set()
    for directory in map(os.path.realpath, directories):
        ancestor = directory
        while ancestor not in checked:
            checked.add(ancestor)
            if table_format := _detect_table_format(ancestor):
                raise InputError(
                    f"{ancestor} is a table in {table_format} format, which is not supported. Its data files"
                    " include deleted and replaced rows. Export the table to Parquet, or pass an Arrow"
                    " stream of it as the input."
                )
            ancestor = os.path.dirname(ancestor)


def _detect_table_format(directory: str) -> str | None:
    """Return "Delta", "Hudi" or "Iceberg" if `directory` is the root of such a table, or else None."""
    if os.path.isdir(os.path.join(directory, "_delta_log")):
        return "Delta"
    if os.path.isdir(os.path.join(directory, ".hoodie")):
        return "Hudi"
    try:
        metadata_names = os.listdir(os.path.join(directory, "metadata"))
    except OSError:
        return None
    return "Iceberg" if any(".metadata.json" in name for name in metadata_names) else None
