"""The file mode of an atomic replacement that is private."""

import stat
from pathlib import Path

import pytest

from fedopt.common import atomic_files

pytestmark = pytest.mark.usefixtures("working_directory")


def get_mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def test_private_replacement_ignores_the_previous_mode():
    for path in (Path("state"), Path(".state.part")):
        path.touch()
        path.chmod(0o644)
    with atomic_files.replace_atomically(Path("state"), is_private=True) as file:
        file.write(b"secret")
    assert get_mode("state") == 0o600
    assert [path.name for path in Path().iterdir()] == ["state"]
