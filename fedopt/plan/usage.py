"""How a script refers to its inputs' columns, which decides whether a new field would change its result."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ColumnUsage:
    """The references in a script. Names are in lower case and unresolved, so any identifier may be one."""

    has_star: bool = False
    """Whether a select list has `*` or `COLUMNS`, or a query has no select list."""
    has_partial_star: bool = False
    """Whether a star may leave columns out, as with `EXCLUDE`."""
    value_names: frozenset[str] = frozenset()
    """The names that are used as whole values."""
    qualifier_names: frozenset[str] = frozenset()
    """The names that precede `.member`."""

    def union(self, other: ColumnUsage) -> ColumnUsage:
        """Return the combined stars and referenced names of `self` and `other`."""
        return ColumnUsage(
            self.has_star or other.has_star,
            self.has_partial_star or other.has_partial_star,
            self.value_names | other.value_names,
            self.qualifier_names | other.qualifier_names,
        )


NO_USAGE = ColumnUsage()
