"""Translation of other libraries' exceptions into `InputError`."""

import contextlib
from collections.abc import Iterator

from fedopt.errors import Error, InputError


@contextlib.contextmanager
def wrap_input_errors(label: str) -> Iterator[None]:
    """Reraise any foreign exception of the block as an `InputError` that names the input `label`."""
    try:
        yield
    except Error, MemoryError:
        raise
    except Exception as error:
        raise InputError(f"Cannot read {label}: {str(error).strip()}") from error
