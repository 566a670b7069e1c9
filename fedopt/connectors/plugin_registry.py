"""A registry of named plug-ins, which are built in, registered by a call, or installed as entry points."""

import pkgutil
from collections.abc import Callable, Mapping

from fedopt.errors import OptionError


class PluginRegistry[T]:
    """Finds the plug-ins of one interface by case-insensitive name, and imports each at its first use."""

    def __init__(
        self, entry_point_group: str, plugin_type: Callable[..., T], builtins: Mapping[str, str]
    ) -> None:
        """`builtins` maps names to `module:class`, as entry points do. Each class takes no arguments."""
        assert isinstance(plugin_type, type)  # The annotation `type[T]` would exclude abstract classes.
        self._entry_point_group = entry_point_group
        self._plugin_type: type[T] = plugin_type
        self._builtins = builtins
        self._plugins: dict[str, T] = {}

    def is_builtin(self, name: str) -> bool:
        return name.lower() in self._builtins

    def register(self, name: str, plugin: T) -> None:
        """Register `plugin` as `name`, replacing any earlier one.

        Raise `OptionError` if `name` is built in.
        """
        if self.is_builtin(name):
            raise OptionError(f"Cannot register a plug-in as {name!r}: that name is built in.")
        self._plugins[name.lower()] = plugin

    def find(self, name: str) -> T | None:
        """Return the plug-in `name`, or None. Entry points are scanned only for a name that is unknown."""
        name = name.lower()
        if name in self._plugins:
            return self._plugins[name]
        if name in self._builtins:
            plugin = pkgutil.resolve_name(self._builtins[name])()
        else:
            plugin = self._load_entry_point(name)
        # One group serves several interfaces, so an entry point may implement only another one.
        if not isinstance(plugin, self._plugin_type):
            return None
        return self._plugins.setdefault(name, plugin)

    def list_names(self) -> list[str]:
        """Return the names of all plug-ins, without importing any."""
        return list(dict.fromkeys([*self._builtins, *self._plugins, *self._scan_entry_points()]))

    def _scan_entry_points(self) -> dict[str, str]:
        """Return the `module:class` of each installed entry point, by lower-case name."""
        import importlib.metadata  # Imported here to keep it out of the start-up time.

        entry_points = importlib.metadata.entry_points(group=self._entry_point_group)
        return {entry_point.name.lower(): entry_point.value for entry_point in entry_points}

    def _load_entry_point(self, name: str) -> object:
        """Import and instantiate the entry point `name`, or return None if none is installed.

        Raise `OptionError` if loading fails.
        """
        reference = self._scan_entry_points().get(name)
        if reference is None:
            return None
        try:
            return pkgutil.resolve_name(reference)()
        except Exception as error:
            raise OptionError(
                f"Cannot load {reference}, the entry point {name} in the group {self._entry_point_group}:"
                f" {type(error).__name__}: {error}"
            ) from error
