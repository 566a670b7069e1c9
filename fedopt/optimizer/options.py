"""The validated options of the planner."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fedopt.common.duckdb_connection import PythonUdf
from fedopt.costs.profile import Profile
from fedopt.errors import OptionError
from fedopt.execution.batch_config import BatchConfig
from fedopt.optimizer.rules.insert_eddies import validate_routing
from fedopt.optimizer.statistics.declared import DeclaredStatistics

MAX_PARALLELISM = 64


@dataclass(frozen=True, kw_only=True)
class PlannerOptions:
    """Everything that a plan depends on, apart from the query and its inputs.

    The fields without a description have the meaning of the arguments of `fedopt.optimize()`.
    """

    profile: Profile
    profile_name: str
    """Where `profile` comes from, as EXPLAIN shows it."""
    batch_config: BatchConfig
    has_fixed_batch_rows: bool = False
    """Whether the user has chosen `batch_config.batch_rows`."""
    has_fixed_workers: bool = False
    """Whether the user has chosen `batch_config.workers`."""
    placement: str | Mapping[str, str] = "auto"
    join_order: str = "auto"
    routing: str = "auto"
    parts: int | str = "auto"
    jit_cost: float = 0
    functions: Sequence[PythonUdf] = ()
    rates: Mapping[str, float] = field(default_factory=dict)
    statistics: Mapping[str, DeclaredStatistics] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """Raise `OptionError` if `join_order`, `routing` or `parts` is invalid."""
        if self.join_order not in ("auto", "written"):
            raise OptionError(f"join_order takes auto or written, not {self.join_order!r}.")
        validate_routing(self.routing)
        if self.parts != "auto" and not (type(self.parts) is int and 1 <= self.parts <= MAX_PARALLELISM):
            raise OptionError(
                f"parts takes auto or a number from 1 to {MAX_PARALLELISM}, not {self.parts!r}."
            )

    @property
    def has_placement_hints(self) -> bool:
        """Whether `placement` assigns engines to operators by name, which ties it to one plan."""
        return isinstance(self.placement, Mapping)
