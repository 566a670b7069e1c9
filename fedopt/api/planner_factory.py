"""Creates the planner, which needs the runtime to evaluate the columns of a `PIVOT`."""

from functools import partial

from fedopt.api.prefetch import evaluate_first_column
from fedopt.catalog.catalog import Catalog
from fedopt.optimizer.options import PlannerOptions
from fedopt.optimizer.planner import Planner


def create_planner(
    options: PlannerOptions, catalog: Catalog, *, as_live: bool = False, keep_open: bool = False
) -> Planner:
    """Return a planner over `catalog` for a run in this process.

    `as_live` applies watermark delays to bounded input. `keep_open` leaves windows open at the end of the
    input, for another input to continue.
    """
    return Planner(
        options=options,
        catalog=catalog,
        evaluate_pivot=partial(evaluate_first_column, catalog, options.batch_config),
        as_live=as_live,
        keep_open=keep_open,
    )
