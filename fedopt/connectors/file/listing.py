"""Lists the local files that a path, a directory or a glob stands for."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from fedopt.connectors.file.directories import find_entries, is_glob, is_hidden
from fedopt.connectors.file_system import resolve_file_uri
from fedopt.connectors.formats.registry import get_format_for_path
from fedopt.errors import InputError, suggest_name


def list_required_files(pattern: str) -> list[Path]:
    """Return the files of `pattern` like `list_files`.

    Raise `InputError` if there is none, or if an entry is a broken link or not a regular file.
    """
    files = _list_regular_files(pattern, is_strict=True)
    if files:
        return files
    path = _to_local_path(pattern)
    if path.is_dir():
        raise InputError(f"The directory {path} holds no data files.")
    if is_glob(pattern):
        raise InputError(f"No file matches {pattern}.")
    try:
        path.stat()
    except FileNotFoundError, NotADirectoryError, ValueError:
        pass
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    siblings = (entry.name for entry in path.parent.glob("*") if get_format_for_path(entry) and entry != path)
    raise InputError(f"There is no file {pattern}.{suggest_name(path.name, siblings, max_listed=5)}")


def list_files(pattern: str) -> list[Path]:
    """Return the file `pattern`, or the data files in that directory or matching that glob, sorted by name.

    Broken links are omitted, since the target of one in a tailed directory may yet be created.
    """
    return _list_regular_files(pattern, is_strict=False)


def is_path_in_pattern(pattern: str, target: Path) -> bool:
    """Return whether `pattern` would list a file at the resolved path `target`."""
    path = Path(os.path.expanduser(pattern)).resolve()  # noqa: PTH111
    if path.is_dir():
        components = target.relative_to(path).parts if target.is_relative_to(path) else ()
        return bool(components) and not any(map(is_hidden, components))
    return target == path or bool(re.match(glob.translate(str(path), recursive=True), str(target)))


def _list_regular_files(pattern: str, *, is_strict: bool) -> list[Path]:
    """Return the regular files of the directory or glob `pattern`, in natural sort order.

    Any other `pattern` is returned as is if it exists, even as a pipe. If `is_strict`, an entry that is not a
    regular file raises `InputError` instead of being omitted.
    """
    path = _to_local_path(pattern)
    if not path.is_dir():
        if path.exists():
            return [path]
        if not is_glob(pattern):
            return []
    entries = [entry for entry in find_entries(path) if _is_regular_file(entry, is_strict=is_strict)]
    return [Path(name) for name in _sort_naturally(entry.path for entry in entries)]


def _is_regular_file(entry: os.DirEntry[str], *, is_strict: bool) -> bool:
    """Return whether `entry` resolves to a regular file.

    Raise `InputError` if it is inaccessible or, with `is_strict`, instead of returning False.
    """
    try:
        if entry.is_file():
            return True
    except OSError as error:
        raise InputError(f"Cannot read {Path(entry.path)}: {error.strerror}.") from error
    if is_strict:
        problem = (
            "it is not a regular file" if Path(entry.path).exists() else "its link target does not exist"
        )
        raise InputError(f"Cannot read {Path(entry.path)}: {problem}.")
    return False


def _to_local_path(pattern: str) -> Path:
    """Resolve a `file:` URI and `~` in `pattern`. Raise `InputError` if it is empty or another URI."""
    pattern = resolve_file_uri(pattern)
    if re.match(r"\w+://", pattern):
        raise InputError(f"Cannot read {pattern}: only local files are supported.")
    if not pattern:
        raise InputError("An input's path is empty.")
    return Path(os.path.expanduser(pattern))  # noqa: PTH111 (Path.expanduser fails on a file named ~x)


def _sort_naturally(paths: Iterable[str]) -> list[str]:
    """Sort `paths` with numbers compared by value, so that part-2 precedes part-10."""
    return sorted(paths, key=lambda path: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), path), path))
