"""The registered engines and physical operators."""

from collections.abc import Sequence

import pyarrow as pa

from fedopt.costs.profile import register_unit_costs
from fedopt.engines.base import Engine, OperatorContext, OperatorSpec, find_default_spec
from fedopt.engines.db import batch_sql
from fedopt.engines.db.engine import DUCKDB_ENGINE
from fedopt.engines.eddy.spec import ROUTINGS, EddySpec
from fedopt.engines.spe.engine import STREAM_ENGINE
from fedopt.engines.spe.expressions import compile_expression
from fedopt.errors import ExecutionError
from fedopt.execution.batch import Batch, broadcast_scalar
from fedopt.execution.operator import Operator
from fedopt.plan.expressions import Expression
from fedopt.plan.physical.fragments import EngineId, Fragment

_ENGINES: dict[EngineId, Engine] = {engine.id: engine for engine in (STREAM_ENGINE, DUCKDB_ENGINE)}


def list_engines() -> Sequence[Engine]:
    """Return all engines. Between placements of equal cost, the earlier engine is chosen."""
    return list(_ENGINES.values())


def get_engine(engine_id: EngineId) -> Engine:
    return _ENGINES[engine_id]


def register_operator(spec: OperatorSpec) -> None:
    """Add `spec` to its engine and register its `unit_costs`, in this process.

    Raises `ValueError` if `spec.tag` is empty or already used in that engine.
    """
    specs = _ENGINES[spec.engine].specs
    if not spec.tag or any(other.tag == spec.tag for other in specs):
        raise ValueError(
            f"The operator tag {spec.tag!r} is empty or already used in the engine {spec.engine}."
        )
    register_unit_costs(spec.unit_costs)
    specs.append(spec)


def get_spec(fragment: Fragment) -> OperatorSpec:
    """Return the spec of the operator that runs `fragment`.

    Raises `ExecutionError` if there is none, as for a stored plan whose operator is no longer registered.
    """
    engine = _ENGINES[fragment.engine]
    if fragment.operator_tag:
        for spec in engine.specs:
            if spec.tag == fragment.operator_tag:
                return spec
        raise ExecutionError(
            f"{fragment.name} needs the operator {fragment.operator_tag!r}, which is not registered in"
            f" {engine.sentence_label}. Run it with the fedopt that planned it."
        )
    # Among fused stages, the one with the widest state scope determines the operator.
    default_spec = find_default_spec(engine, max(fragment.stages, key=lambda stage: stage.state_scope))
    if not default_spec:
        raise ExecutionError(f"{fragment.name} cannot run in {engine.sentence_label}.")
    return default_spec


def create_operator(fragment: Fragment, context: OperatorContext) -> Operator:
    """Create the operator that runs `fragment`, with empty state."""
    return get_spec(fragment).create(fragment, context)


def evaluate_expression(expression: Expression, batch: Batch) -> pa.Array:
    """Return the value of `expression` for each row of `batch`, outside any plan.

    Uses the SPE if it supports `expression`, since it has no overhead per call, and otherwise DuckDB. Raises
    `ExecutionError` if the evaluation fails.
    """
    if function := compile_expression(expression):
        return broadcast_scalar(function(batch), batch.length)
    return batch_sql.evaluate_in_duckdb(expression, batch)


def _register_builtin_operators() -> None:
    """Register the `unit_costs` of every engine's specs, and one `EddySpec` per routing policy."""
    for engine in list_engines():
        for spec in engine.specs:
            register_unit_costs(spec.unit_costs)
    for routing in ROUTINGS:
        register_operator(EddySpec(routing))


_register_builtin_operators()
