"""Every expression that the SPE compiles returns DuckDB's values, and fails exactly where DuckDB does."""

import itertools
import math
import random
from functools import partial

import pyarrow as pa
import pytest

from fedopt.engines.db.batch_sql import evaluate_in_duckdb
from fedopt.engines.spe.expressions import compile_expression
from fedopt.errors import ExecutionError, SqlError
from fedopt.execution.batch import Batch, broadcast_scalar
from fedopt.plan.expressions import (
    Column,
    Constant,
    make_call,
    make_case,
    make_cast,
    make_constant,
    make_function_call,
    make_infix,
    to_sql,
)
from fedopt.plan.fallibility import can_fail
from fedopt.plan.types import SqlType

FLOATS = [0.0, -0.0, 0.1, -2.5, 3.0, 3e38, math.inf, -math.inf, math.nan]
VALUES = {
    "TINYINT": [0, 1, -1, 127, -128],
    "INTEGER": [0, 3, -7, 2**24 + 1, 2**31 - 1, -(2**31)],
    "BIGINT": [0, 2, -5, 2**53 + 1, 2**63 - 1, -(2**63)],
    "UINTEGER": [0, 5, 2**32 - 1],
    "UBIGINT": [0, 1, 2**64 - 1],
    "HUGEINT": [0, -3, 2**70],
    "DECIMAL(6,2)": [0, 3, -7],
    "FLOAT": FLOATS,
    "DOUBLE": [*FLOATS, 1e308],
    "BOOLEAN": [True, False],
    "VARCHAR": ["", "a", "B", "é", "1"],
    "TIMESTAMP": [0, -1, 86_400_000_000, 2**63 - 1, 1 - 2**63],
    "DATE": [0, 1],
}
COLUMNS = [Column(f"{name}{suffix}", SqlType(name)) for name in VALUES for suffix in "12"]
BOOLEAN_COLUMN = COLUMNS[2 * list(VALUES).index("BOOLEAN")]
CONSTANTS = [
    "0",
    "2",
    "-1",
    "300",
    "1.5",
    "0.1",
    "1e0",
    "'a'",
    "'1'",
    "NULL",
    "true",
    "'nan'::DOUBLE",
    "'1970-01-02'",
]
INFIX_OPERATORS = ["+", "-", "*", "/", "//", "%", "=", "<>", "<", "<=", ">", ">=", "and", "or"]
FUNCTIONS = ["abs", "sqrt", "floor", "ceil", "isnan", "to_timestamp", "epoch_ms"]
UNARY_OPERATORS = {"negate": ["(- ", ")"], "not": ["(NOT ", ")"], "is null": ["(", " IS NULL)"]}
SHARD_COUNT = 4
EXECUTION_FAILED = "error"


def iter_expression_factories(generator):
    """Yield functions that each build an expression, or raise `SqlError` if its operand types do not fit."""
    null = make_constant("NULL")
    operands = COLUMNS[1::2] + list(map(make_constant, CONSTANTS))
    for column in COLUMNS[::2]:
        for name in FUNCTIONS:
            yield partial(make_function_call, name, column)
        for type_name in VALUES:
            yield partial(make_cast, column, SqlType(type_name))
        for name, syntax in UNARY_OPERATORS.items():
            yield partial(make_call, name, syntax, [column])
        for operand in operands:
            for name in generator.sample(INFIX_OPERATORS, 4):
                yield partial(make_infix, name, *generator.sample([column, operand], 2))
            in_operands = [column, operand, generator.choice([operand, null])]
            yield generator.choice(
                [
                    partial(make_function_call, "coalesce", column, operand),
                    partial(make_case, BOOLEAN_COLUMN, column, operand),
                    partial(make_call, "in", ["(", " IN (", ", ", "))"], in_operands),
                ]
            )


def generate_batch(generator, row_count, max_value_count=None):
    """Return a batch of `COLUMNS`, drawn from NULL and the first `max_value_count` of each type's values."""
    arrays = {}
    for column in COLUMNS:
        values = [*VALUES[column.type.name][:max_value_count], None]
        arrays[column] = pa.array(generator.choices(values, k=row_count), column.type.arrow)
    return Batch(arrays, row_count)


def evaluate_to_comparable(evaluate, batch):
    """Return the type of `evaluate(batch)` and the `repr` of each value, or `EXECUTION_FAILED`."""
    try:
        values = broadcast_scalar(evaluate(batch), batch.length)
    except ExecutionError:
        return EXECUTION_FAILED
    result_type = values.type
    if pa.types.is_temporal(result_type):
        # Python has no infinite dates, so temporal values are compared as integers.
        values = values.view({4: pa.int32(), 8: pa.int64()}[result_type.byte_width])
    return result_type, list(map(repr, values.to_pylist()))


@pytest.mark.parametrize("shard_index", range(SHARD_COUNT))
def test_compiled_expression_matches_duckdb(shard_index):
    generator = random.Random(0)
    boundary_batch = generate_batch(generator, row_count=200)
    small_value_batch = generate_batch(generator, row_count=30, max_value_count=2)
    factories = itertools.islice(iter_expression_factories(generator), shard_index, None, SHARD_COUNT)
    compared_count = 0
    for build_expression in factories:
        try:
            expression = build_expression()
        except SqlError:
            continue
        if isinstance(expression, Constant):
            continue
        evaluate_in_spe = compile_expression(expression)
        if not evaluate_in_spe:
            continue
        compared_count += 1
        for batch in (boundary_batch, small_value_batch):
            expected = evaluate_to_comparable(partial(evaluate_in_duckdb, expression), batch)
            assert evaluate_to_comparable(evaluate_in_spe, batch) == expected, to_sql(expression)
            assert expected != EXECUTION_FAILED or can_fail(expression), to_sql(expression)
    assert compared_count > 100
