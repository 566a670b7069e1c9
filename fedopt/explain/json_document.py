"""Renders a plan as JSON. Its keys are public, and documented."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from fedopt.common.terminal import escape_control_characters
from fedopt.costs.cost import Cost
from fedopt.explain.model import PlacedOperator, PlanDescription


def render_json(description: PlanDescription, recommendations: Sequence[str]) -> str:
    """Return the JSON document of `description`, with `recommendations` under the key `advice`."""
    return serialize_document(
        {
            "cost": _convert_cost(description.cost),
            "measured_cost": description.measured_cost and _convert_cost(description.measured_cost),
            "cost_profile": description.profile_name,
            "rates": description.rates,
            "paced": description.is_rate_limited,
            "max_rate": description.max_rate if math.isfinite(description.max_rate) else None,
            "bottleneck": description.bottleneck.name,
            "advice": recommendations,
            "links": [asdict(link) for link in description.links],
            "operators": [_convert_operator(operator) for operator in description.operators],
        }
    )


def serialize_document(document: Mapping[str, object]) -> str:
    """Return `document` as indented JSON that is safe to print on a terminal."""
    return escape_control_characters(json.dumps(document, indent=2, ensure_ascii=False))


def _convert_operator(operator: PlacedOperator) -> dict[str, object]:
    """Return the fields of `operator` as a JSON object, without `spec_label`."""
    return {key: value for key, value in asdict(operator).items() if key != "spec_label"}


def _convert_cost(cost: Cost) -> dict[str, object]:
    """Return the fields of `cost` as a JSON object, plus its `load` and `feasible`."""
    return {**asdict(cost), "load": cost.load, "feasible": cost.feasible}
