"""Snapshots of operator state, from which an operator continues in another process."""

from collections.abc import Mapping
from typing import Any, ClassVar

from fedopt.errors import CheckpointError
from fedopt.execution.memory_usage import measure_reachable_arrays

type Snapshot = dict[str, Any]
"""Numbers, text, numpy and Arrow arrays, batches, and lists of these. The keys are a stored format."""

_VERSION_KEY = "state_version"
_FIRST_VERSION = 1
"""The version of a snapshot without `_VERSION_KEY`."""


class Stateful:
    """An object with state that is checkpointed and counts against the memory limit.

    A snapshot shares its arrays with the state, so it must be written out before the state changes. It must
    not include unused capacity, whose bytes could be anything that the process has had in memory.
    """

    stored_keys: ClassVar[Mapping[str, str]] = {}
    """The snapshot key of each attribute that is state, including those of base classes."""
    state_version: ClassVar[int] = _FIRST_VERSION
    """Raise this, and extend `migrate_snapshot`, when the keys or the layout of a value change."""

    def __init_subclass__(cls, stored_keys: Mapping[str, str] | None = None) -> None:
        """Merge `stored_keys`, the snapshot key of each state attribute, with those of the bases."""
        all_keys = dict(stored_keys or {})
        for base in cls.__bases__:
            if issubclass(base, Stateful):
                all_keys.update(base.stored_keys)
        cls.stored_keys = all_keys

    def snapshot(self) -> Snapshot:
        """Return the attributes in `stored_keys` by snapshot key, without copying their arrays.

        Nested `Stateful` objects become nested snapshots. `state_version` is included unless it is the first.
        """
        snapshot = {key: _snapshot_value(getattr(self, name)) for name, key in self.stored_keys.items()}
        if self.state_version != _FIRST_VERSION:
            snapshot[_VERSION_KEY] = self.state_version
        return snapshot

    def restore(self, snapshot: Snapshot) -> None:
        """Load `snapshot` into this object, which must be new and built for the same fragment.

        A snapshot with another `state_version` is first passed through `migrate_snapshot`.
        """
        version = snapshot.get(_VERSION_KEY, _FIRST_VERSION)
        if version != self.state_version:
            snapshot = self.migrate_snapshot(snapshot, version)
        for name, key in self.stored_keys.items():
            setattr(self, name, _restore_value(getattr(self, name), snapshot[key]))

    def migrate_snapshot(self, snapshot: Snapshot, version: int) -> Snapshot:
        """Convert `snapshot` from `version` to `state_version`. By default, raise `CheckpointError`."""
        raise CheckpointError(
            f"The checkpoint has operator state of version {version}, but this fedopt reads version"
            f" {self.state_version}. Resume it with the fedopt that wrote it, or a newer one."
        )

    def get_memory_usage(self) -> int:
        """Return the size of the state in bytes. Override this if some state is not in arrays."""
        return measure_reachable_arrays(self)


def _snapshot_value(value: object) -> object:
    """Return `value` with each `Stateful` object, also within lists, replaced by its snapshot."""
    if isinstance(value, Stateful):
        return value.snapshot()
    if isinstance(value, list):
        return [_snapshot_value(element) for element in value]
    return value


def _restore_value(initial: object, stored: Any) -> object:
    """Return the value of an attribute that is now `initial` and has the snapshot value `stored`.

    If `initial` is a `Stateful` object or a list of those, each is restored in place.
    """
    if isinstance(initial, Stateful):
        initial.restore(stored)
        return initial
    if isinstance(initial, list) and initial and isinstance(initial[0], Stateful):
        return [_restore_value(element, snapshot) for element, snapshot in zip(initial, stored, strict=True)]
    return stored
