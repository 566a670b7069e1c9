"""Locates the data directories that ship with fedopt."""

from pathlib import Path


def get_data_directory(name: str) -> Path:
    """Return the data directory `name`, which is in the package in a wheel and beside it in a checkout."""
    package_directory = Path(__file__).parents[1]
    if (package_directory / name).is_dir():
        return package_directory / name
    return package_directory.parent / name
