"""The names and types of a query's result, with the properties that DuckDB's type names do not show."""

import json
from typing import Any, NamedTuple

from fedopt.common.duckdb_connection import Connection
from fedopt.plan.types import SqlType, from_field


class ResultColumn(NamedTuple):
    """One column of a query's result."""

    name: str
    type: SqlType
    lost_property: str = ""
    """Describes a property of the column that `type` omits, and that is lost outside its DuckDB statement."""


def describe_query(connection: Connection, sql: str, *, reads_collations: bool = False) -> list[ResultColumn]:
    """Return the result columns of `sql`, without running it.

    `reads_collations` says that its tables have collated columns. Raises DuckDB's error if it does not bind.
    """
    relation = connection.sql(sql)
    results = [ResultColumn(name, SqlType(str(sql_type))) for name, sql_type, *_ in relation.description]
    for index, result in enumerate(results):
        if "AGGREGATE_STATE" in result.type.name:  # No value can be cast to this type.
            field = relation.limit(0).to_arrow_table().schema.field(index)
            results[index] = ResultColumn(result.name, from_field(field), "An aggregate state")
    if reads_collations or "COLLATE" in sql.upper():
        for index, plan_type in enumerate(_read_plan_types(connection, sql, len(results))):
            results[index] = _add_collation(results[index], plan_type)
    return results


def _read_plan_types(connection: Connection, sql: str, column_count: int) -> list[Any]:
    """Return the result types in DuckDB's plan JSON for `sql`, or None for each if there is no such plan."""
    query = f"SELECT * FROM ({sql}\n)"
    ((document,),) = connection.execute("SELECT json_serialize_plan(?::VARCHAR)", [query]).fetchall()
    match json.loads(document or "{}"):
        case {"plans": [{"expressions": list(expressions)}]} if len(expressions) == column_count:
            return [expression.get("return_type") for expression in expressions]
    return [None] * column_count


def _add_collation(result: ResultColumn, plan_type: Any) -> ResultColumn:
    """Return `result` with the collation of `plan_type`, which is its type in DuckDB's plan JSON.

    Set `lost_property` instead if the collation is within a nested type, or if `plan_type` is None. A
    `result` without VARCHAR is returned unchanged.
    """
    if "VARCHAR" not in result.type.name:
        return result
    if plan_type is None:
        return result._replace(lost_property="A collation that DuckDB's plan does not show")
    collations = _find_collations(plan_type)
    if not collations:
        return result
    if result.type.name != "VARCHAR":
        return result._replace(lost_property="A collation within a list, struct or map")
    return result._replace(type=SqlType("VARCHAR", collations[0]))


def _find_collations(value: Any) -> list[str]:
    """Return the collations at any depth in the JSON `value`."""
    if isinstance(value, dict):
        if value.get("collation"):
            return [value["collation"]]
        return _find_collations(list(value.values()))
    collations = []
    if isinstance(value, list):
        for element in value:
            collations += _find_collations(element)
    return collations
