"""The subset of DuckDB's plan JSON that the analyses in this package understand.

DuckDB does not promise that this format is stable. A key that is new or renamed could change an operator's
meaning, so a plan that has one is treated as opaque.
"""

from typing import Any

_JOIN_KEYS = "join_type mark_index left_projection_map right_projection_map"
_COMPARISON_JOIN_KEYS = f"{_JOIN_KEYS} conditions mark_types duplicate_eliminated_columns delim_flipped"
_SET_OPERATION_KEYS = "table_index column_count setop_all allow_out_of_order"
_KEY_NAMES = {
    "AGGREGATE_AND_GROUP_BY": """expressions group_index aggregate_index groupings_index groups grouping_sets
        grouping_functions distinct_validity""",
    "ANY_JOIN": f"{_JOIN_KEYS} condition",
    "CHUNK_GET": "table_index chunk_types collection column_ids",
    "CROSS_PRODUCT": "",
    "CTE_REF": "table_index cte_index chunk_types bound_columns is_recurring",
    "DELIM_GET": "table_index chunk_types",
    "DISTINCT": "distinct_type distinct_targets order_by",
    "DUMMY_SCAN": "table_index",
    "EMPTY_RESULT": "return_types bindings",
    "EXPRESSION_GET": "table_index expr_types expressions",
    "FILTER": "expressions projection_map",
    "GET": """table_index returned_types names projection_ids table_filters arguments qname has_serialize
        positional_arguments named_arguments parameters named_parameters input_table_types input_table_names
        projected_input column_indexes extra_info ordinality_idx row_group_order_options
        scan_partition_indices source_ordinality table_filters_by_projection has_pushed_projection
        at_clause""",
    "LIMIT": "limit_val offset_val unpruned_offset",
    "MATERIALIZED_CTE": "table_index column_count ctename materialize",
    "ORDER_BY": "orders projections",
    "PIVOT": "pivot_index bound_pivot",
    "POSITIONAL_JOIN": "",
    "PROJECTION": "table_index expressions",
    "RECURSIVE_CTE": """union_all ctename table_index column_count key_targets ref_recurring
        payload_aggregates internal_types""",
    "SAMPLE": "sample_options",
    "UNNEST": "unnest_index expressions",
    "WINDOW": "window_index expressions",
    **dict.fromkeys(("COMPARISON_JOIN", "DELIM_JOIN", "ASOF_JOIN"), _COMPARISON_JOIN_KEYS),
    **dict.fromkeys(("UNION", "EXCEPT", "INTERSECT"), _SET_OPERATION_KEYS),
}
"""The space-separated keys of each operator type, apart from `type` and `children`."""
_OPERATOR_KEYS = {f"LOGICAL_{name}": {"type", "children", *keys.split()} for name, keys in _KEY_NAMES.items()}
_CONDITION_KEYS = frozenset({"left", "right", "comparison"})
_ORDER_KEYS = frozenset({"type", "null_order", "expression"})
_JOIN_TYPES = frozenset(
    ("INNER", "LEFT", "RIGHT", "FULL", "SINGLE", "MARK", "SEMI", "ANTI", "RIGHT_SEMI", "RIGHT_ANTI")
)


def is_recognized(operator: dict[str, Any]) -> bool:
    """Return whether `operator` and its descendants have known types and exactly the known keys."""
    if operator.keys() - {"function_data"} != _OPERATOR_KEYS.get(operator.get("type", "")):
        return False
    if operator.get("join_type", "INNER") not in _JOIN_TYPES:
        return False
    if operator["type"] == "LOGICAL_GET" and not _is_scan_recognized(operator):
        return False
    if any(condition.keys() != _CONDITION_KEYS for condition in operator.get("conditions", ())):
        return False
    if any(order.keys() != _ORDER_KEYS for order in operator.get("orders", ())):
        return False
    expressions = [value for key, value in operator.items() if key != "children"]
    return _are_references_indexed(expressions) and all(map(is_recognized, operator["children"]))


def _is_scan_recognized(scan: dict[str, Any]) -> bool:
    """Return whether the LOGICAL_GET `scan` has the JSON form that lineage tracing expects.

    It must name a table if and only if it is a `seq_scan`, list its columns by index, and have no
    `projection_ids`.
    """
    is_table_scan = scan["qname"].get("path") == ["seq_scan"]
    if is_table_scan != ("table" in (scan.get("function_data") or {})):
        return False
    return not scan["projection_ids"] and all("index" in column for column in scan["column_indexes"])


def _are_references_indexed(value: object) -> bool:
    """Return whether every column reference in the JSON `value` has an explicit index."""
    if isinstance(value, dict):
        if value.get("type") == "BOUND_REF":
            return "index" in value
        return _are_references_indexed(list(value.values()))
    return not isinstance(value, list) or all(map(_are_references_indexed, value))
