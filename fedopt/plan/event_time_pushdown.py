"""Makes a column an event time by pushing its definition down to the scans, which then emit watermarks."""

from collections.abc import Sequence
from dataclasses import replace

from fedopt.plan.expressions import (
    Column,
    Expression,
    collect_columns,
    is_volatile,
    make_constant,
    make_infix,
    substitute_expressions,
)
from fedopt.plan.nodes import (
    BaseJoin,
    EventTime,
    Filter,
    JoinType,
    Limit,
    Node,
    Over,
    PassthroughQuery,
    Project,
    Scan,
    TableToStream,
    Union,
    collect_scans,
    map_nodes,
)
from fedopt.plan.nodes.scan import TimeGranularity


def push_down_event_time(
    node: Node, time: Column, windows: TimeGranularity, *, is_optional: bool = False
) -> Node:
    """Return `node` with its column `time` computed by the scans, as an event time with watermarks.

    `windows` are the consumer's windows or buckets, at whose ends a watermark matters. `is_optional` allows
    rows whose time is NULL. `node` is returned unchanged if it emits retractions, or if `time` depends on
    more than one source row, as a window bound or a maximum does.
    """
    event_time = EventTime(time, time.name, frozenset([windows]), is_optional=is_optional)
    return _push_down(node, time, event_time, []) or node


def propagate_stream_scans(root: Node) -> Node:
    """Return the plan in which every scan of a source is a stream if any scan of that source is."""
    scans = collect_scans(root)
    stream_sources = {scan.source for scan in scans if scan.is_stream}
    continuous_sources = {scan.source for scan in scans if scan.is_continuous_source}

    def convert_scan(node: Node) -> Node:
        if isinstance(node, Scan) and node.source in stream_sources:
            return replace(node, is_stream=True, is_continuous_source=node.source in continuous_sources)
        return node

    return map_nodes(root, convert_scan)


def _push_down(node: Node, column: Column, time: EventTime, guards: Sequence[Expression]) -> Node | None:
    """Return `node` rewritten so that its scans compute `time.value` as the event time `column`.

    Return None if that is impossible, as through an aggregate or a changelog. `guards` are the conditions of
    the filters above `node`: a row that fails one needs no valid time.
    """
    match node:
        case _ if node.emits_retractions:
            return None
        case Scan():
            return _add_to_scan(node, column, time, guards)
        case Project():
            inlined_time = replace(time, value=substitute_expressions(time.value, node.computed))
            inlined_guards = [substitute_expressions(guard, node.computed) for guard in guards]
            new_input = _push_down(node.input, column, inlined_time, inlined_guards)
            if new_input is None:
                return None
            remaining = {other: value for other, value in node.computed.items() if other is not column}
            return replace(node, inputs=(new_input,), computed=remaining)
        case Filter():
            return _push_into_input(node, 0, column, time, [*node.conditions, *guards])
        case Over() | Limit():
            return _push_into_input(node, 0, column, time, guards)
        case BaseJoin():
            candidates = node.inputs if node.join_type is JoinType.INNER else node.inputs[:1]
            for index, child in enumerate(candidates):
                if child.can_compute(time.value):
                    return _push_into_input(node, index, column, time, guards)
        case Union():
            return _push_into_union(node, column, time, guards)
        case PassthroughQuery() if time.value is column:
            return _push_through_passthrough(node, column, time)
    return None


def _push_into_input(
    node: Node, index: int, column: Column, time: EventTime, guards: Sequence[Expression]
) -> Node | None:
    """Return `node` with the scans below its input at `index` computing `time` as event time `column`.

    Return None if that is impossible. `guards` are downstream filter conditions: a row that fails one needs
    no valid time. Those that the input cannot compute are dropped.
    """
    child = node.inputs[index]
    if not child.can_compute(time.value):
        return None
    new_child = _push_down(child, column, time, [guard for guard in guards if child.can_compute(guard)])
    return node.with_input(index, new_child) if new_child else None


def _add_to_scan(scan: Scan, column: Column, time: EventTime, guards: Sequence[Expression]) -> Scan | None:
    """Return `scan` as a stream with `time` as its event time `column`, merged with any existing one.

    `guards` are downstream filter conditions, and a row that fails a non-volatile one needs no valid time.
    The delay comes from a `WATERMARK` clause on the same value. Return None if `time.value` is volatile or
    constant, unless it is processing time.
    """
    definitions = {other_column: other.value for other_column, other in scan.event_times.items()}
    value = substitute_expressions(time.value, definitions)
    time = replace(time, value=value)
    if time.is_processing_time:
        time = replace(time, delay=0, is_optional=False)
    elif is_volatile(value) or not collect_columns(value):
        return None
    else:
        guards = [substitute_expressions(guard, definitions) for guard in guards]
        guards = [guard for guard in guards if not is_volatile(guard)]
        delay = scan.watermark[1] if scan.watermark and scan.watermark[0] == value else None
        time = replace(
            time,
            guard=make_infix("and", make_constant("true"), *guards) if guards else None,
            delay=delay,
            is_optional=time.is_optional and delay is None,
        )
    return replace(
        scan,
        event_times={**scan.event_times, column: time.merge(scan.event_times.get(column))},
        is_stream=True,
    )


def _push_into_union(union: Union, column: Column, time: EventTime, guards: Sequence[Expression]) -> Union:
    """Return `union` with `time` pushed into each input, and emitted as its output `column`.

    An input that cannot take the event time still computes the value, as an ordinary column. `guards` are
    downstream filter conditions: a row that fails one needs no valid time.
    """
    new_inputs = []
    input_columns = []
    for index, child in enumerate(union.inputs):
        column_mapping = union.get_input_mapping(index)
        value = substitute_expressions(time.value, column_mapping)
        if isinstance(value, Column):
            input_column = value
        else:
            input_column = Column(column.name, column.type)
            child = Project((child,), {input_column: value})
        input_guards = [substitute_expressions(guard, column_mapping) for guard in guards]
        new_child = _push_down(child, input_column, replace(time, value=input_column), input_guards)
        new_inputs.append(new_child or child)
        input_columns.append(input_column)
    return Union(tuple(new_inputs), {**union.column_mapping, column: tuple(input_columns)})


def _push_through_passthrough(node: PassthroughQuery, column: Column, time: EventTime) -> Node | None:
    """Return `node` with `time` pushed into the input whose column the result `column` copies.

    Return None if `column` is not a copy of an input column, or if the push-down into that input fails.
    """
    # Which input is the stream may not be known yet, so each is tried as a stream.
    for index, child in enumerate(node.inputs):
        candidate = node.with_input(index, TableToStream((child,))) if child.is_table else node
        input_column = candidate.forwarded_columns.get(column)
        if input_column and input_column in child.column_set:
            return _push_into_input(node, index, input_column, replace(time, value=input_column), [])
    return None
