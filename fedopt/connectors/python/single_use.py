"""Shared state for inputs that can be read only once, such as iterators, however often they are opened.

Planning peeks at such an input, and a later plan may open it again. Both must see the peeked rows, and
a second run must fail instead of reading what the first one left. The state cannot be stored on an
arbitrary object, so it is kept here for as long as the input is alive.

Built-in iterators such as `map` allow no weak reference. Their records hold them, and are removed when the
reference count shows that nothing else does. A fixed number of records would leak or forget some.
"""

import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fedopt.errors import InputError


@dataclass(eq=False)
class _InputRecord:
    """The state of one single-use input."""

    state: Any
    """None once a run has claimed it. It must not refer to the input, or neither would ever be freed."""
    pinned_input: object = None
    """The input, if it allows no weak reference. Holding it keeps its id from being reused."""

    @property
    def reference_count(self) -> int:
        """The reference count of `pinned_input`, to compare with `_UNSHARED_REFERENCE_COUNT`."""
        return sys.getrefcount(self.pinned_input)


_UNSHARED_REFERENCE_COUNT = _InputRecord(None, object()).reference_count
_lock = threading.RLock()
_records: dict[int, _InputRecord] = {}
"""By the id of the input, which need not be hashable."""


class SingleUseInput[T]:
    """A handle on the state that all openings of one input share, until a run claims it."""

    def __init__(self, label: str, input_object: object, create_state: Callable[[], T]) -> None:
        """Attach to the shared state of `input_object`, calling `create_state` only on its first opening."""
        self._label = label
        self._input_object = input_object  # An unclaimed handle keeps the input, and so its record, alive.
        with _lock:
            _remove_unreferenced_records()
            if id(input_object) not in _records:
                _add_record(input_object, create_state())
            self._record = _records[id(input_object)]

    def peek(self) -> T:
        """Return the state, or raise `InputError` if a run has claimed it."""
        state: T | None = self._record.state
        if state is None:
            raise InputError(
                f"Cannot read {self._label} again: an earlier run consumed it."
                " Pass a new one, or a table or file, which can be read many times."
            )
        return state

    def claim(self, *, is_restartable: bool = False) -> T:
        """Remove and return the state for a run, or raise `InputError` if a run has already claimed it.

        Afterwards, the input can be opened again only if `is_restartable`.
        """
        with _lock:
            state = self.peek()
            self._record.state = None
            if is_restartable:
                del _records[id(self._input_object)]
            self._input_object = None
            return state


def _remove_unreferenced_records() -> None:
    """Remove from `_records` each record that holds the last reference to its input. Requires `_lock`."""
    for input_id, record in _records.copy().items():  # The garbage collector may remove a record meanwhile.
        if record.pinned_input is not None and record.reference_count <= _UNSHARED_REFERENCE_COUNT:
            del _records[input_id]


def _add_record(input_object: object, state: object) -> None:
    """Store `state` in `_records` under the id of `input_object`, for as long as that object is in use.

    A finalizer removes the record. An object that allows no weak reference is pinned instead, until
    `_remove_unreferenced_records` releases it.
    """
    try:
        weakref.finalize(input_object, _records.pop, id(input_object), None)
    except TypeError:
        _records[id(input_object)] = _InputRecord(state, pinned_input=input_object)
    else:
        _records[id(input_object)] = _InputRecord(state)
