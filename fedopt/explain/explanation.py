"""The public object for EXPLAIN and EXPLAIN ANALYZE."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from fedopt.common.terminal import escape_control_characters
from fedopt.costs.cost import Cost
from fedopt.explain.alternatives import compute_load_curves, list_alternatives
from fedopt.explain.formatting import format_quantity
from fedopt.explain.html import render_document, render_html
from fedopt.explain.json_document import render_json
from fedopt.explain.model import PlacedOperator, describe_plan
from fedopt.explain.recommendations import recommend_changes
from fedopt.explain.text import render_text
from fedopt.optimizer.placement.costed_plan import CostedPlan
from fedopt.optimizer.placement.engine_placement import Placement
from fedopt.plan.stack_depth import estimate_stack_frames, reserve_stack_frames
from fedopt.runtime.metrics.stats import Stats


class Explanation:
    """A physical plan, and optionally a measured run of it, as text, JSON and HTML.

    After a run, `stats` has its measurements, `plan` has the rates at which unbounded input arrived, and
    `planned_rates` are those that it was optimized for. `profile_name` identifies the cost profile.
    """

    def __init__(
        self,
        plan: CostedPlan,
        placement: Placement,
        stats: Stats | None = None,
        planned_rates: Mapping[str, float] | None = None,
        *,
        profile_name: str | None = None,
    ) -> None:
        self._plan = plan
        self._placement = placement
        self._planned_rates = planned_rates or plan.rates
        self._frame_count = estimate_stack_frames(plan.logical_plan.root)
        with reserve_stack_frames(self._frame_count):
            self._description = describe_plan(plan, placement, stats, profile_name)

    @property
    def operators(self) -> tuple[PlacedOperator, ...]:
        """The operators, inputs first."""
        return self._description.operators

    @property
    def stats(self) -> Stats | None:
        """The statistics of the measured run, if there was one."""
        return self._description.stats

    @property
    def measured_cost(self) -> Cost | None:
        """The cost of the measured run, scaled to the plan's rates, if there was one that read any row."""
        return self._description.measured_cost

    @cached_property
    def advice(self) -> list[str]:
        """Sentences on what to change, if the plan falls behind or its estimates are far off."""
        with reserve_stack_frames(self._frame_count):
            return self._list_recommendations()

    def to_text(self, *, sql: bool = False) -> str:
        """Return the operator tree, summary and advice as text. With `sql`, append the SQL for DuckDB."""
        with reserve_stack_frames(self._frame_count):
            return escape_control_characters(render_text(self._description, self.advice, include_sql=sql))

    def to_json(self) -> str:
        """Return the plan as a JSON document, with the SQL that DuckDB runs."""
        return render_json(self._description, self.advice)

    def to_html(self) -> str:
        """Return the plan as a self-contained HTML page."""
        return render_document(self._repr_html_())

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        """Return the plan as a styled HTML fragment, for notebooks.

        Each call runs the placement search again, for the alternative placements and the load curves.
        """
        with reserve_stack_frames(self._frame_count):
            alternatives = list_alternatives(self._plan, self._placement)
            curves = compute_load_curves(self._plan, self._placement)
        return render_html(self._description, self.advice, alternatives, curves)

    def _list_recommendations(self) -> list[str]:
        """Return sentences of advice if the plan is blocked, overloaded or misestimated, or else [].

        A warning is added if the run kept up at other rates, but the placement is predicted to fall behind at
        the planned ones.
        """
        advice = recommend_changes(self._plan, self._placement, self._description)
        ran_at_other_rates = self._plan.is_rate_limited and self._planned_rates != self._plan.rates
        if ran_at_other_rates and not self._description.is_overloaded:
            planned_problem = replace(self._plan, rates=self._planned_rates).problem
            if not planned_problem.compute_cost(self._placement).feasible:
                rate = format_quantity(sum(self._planned_rates.values()))
                advice.append(f"At the planned {rate} rows/s, it is predicted to fall behind.")
        return advice
