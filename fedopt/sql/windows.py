"""Binds the window table functions `TUMBLE`, `HOP`, `CUMULATE` and `SESSION`."""

from collections.abc import Callable, Mapping

from fedopt.common.duckdb_connection import SessionContext
from fedopt.errors import suggest_name
from fedopt.plan.event_time import INSTANT_WINDOWS, WindowSpec
from fedopt.plan.event_time_pushdown import push_down_event_time
from fedopt.plan.expressions import Column, make_constant, make_infix
from fedopt.plan.nodes import Node, SessionWindow, Window, WindowBounds, ZonedWindow
from fedopt.plan.time_domain import format_duration
from fedopt.plan.zoned_windows import ZonedWindowSpec, localize_windows
from fedopt.sql.expression_binder import ExpressionBinder
from fedopt.sql.intervals import evaluate_interval
from fedopt.sql.parsing import parse_span
from fedopt.sql.relation import ColumnBinding, Relation, project_expressions
from fedopt.sql.tables import resolve_time_column
from fedopt.sql.tokens import NAMED_ARGUMENT_OPERATORS, TokenSpan, TokenStream

MAX_WINDOWS_PER_ROW = 1_000_000

_BOUND_NAMES = ("window_start", "window_end", "window_time")
_PARAMETERS = {
    "TUMBLE": ("data", "timecol", "size", "offset"),
    "HOP": ("data", "timecol", "slide", "size", "offset"),
    "CUMULATE": ("data", "timecol", "step", "size", "offset"),
    "SESSION": ("data", "timecol", "gap"),
}


def bind_window_call(
    tokens: TokenStream,
    context: SessionContext,
    call: TokenSpan,
    bind_input: Callable[[TokenSpan], Relation],
) -> Relation:
    """Bind the `TUMBLE`, `HOP`, `CUMULATE` or `SESSION` call at `call`. `bind_input` binds its input.

    The result has the input's columns plus `window_start`, `window_end` and `window_time`, which replace any
    input columns of those names. Raise `SqlError` for an invalid argument.
    """
    name_index = call.start + 2 if tokens.get_word(call.start) == "TABLE" else call.start
    is_session = tokens.get_word(name_index) == "SESSION"
    arguments = _parse_arguments(tokens, name_index)
    input_span, key_spans = _parse_data_argument(tokens, arguments["data"], is_session=is_session)
    relation = bind_input(input_span)
    time_column = resolve_time_column(tokens, _parse_time_argument(tokens, arguments["timecol"]), relation)
    bound_type = make_infix("+", time_column, make_constant("INTERVAL 0 SECONDS")).type
    bounds = WindowBounds(*(Column(name, bound_type) for name in _BOUND_NAMES))
    node: Node
    if is_session:
        binder = ExpressionBinder(tokens, context, relation)
        keys = [binder.bind_row_expression(parse_span(tokens, span)) for span in key_spans]
        node, key_columns = project_expressions(relation.node, keys)
        gap = evaluate_interval(tokens, context, arguments["gap"], "gap", min_micros=1)
        inputs = (push_down_event_time(node, time_column, INSTANT_WINDOWS),)
        node = SessionWindow(inputs, time_column, bounds, tuple(key_columns.values()), gap)
    else:
        time_zone = context.time_zone if bound_type.is_zoned else "UTC"
        window_spec = localize_windows(_bind_window_spec(tokens, context, arguments), time_zone)
        inputs = (push_down_event_time(relation.node, time_column, window_spec),)
        if isinstance(window_spec, ZonedWindowSpec):
            node = ZonedWindow(inputs, time_column, bounds, window_spec)
        else:
            node = Window(inputs, time_column, bounds, window_spec)
    bindings = [binding for binding in relation.bindings if binding.name.lower() not in _BOUND_NAMES]
    bindings += [ColumnBinding(bound.name, bound, relation.table_name) for bound in bounds]
    return Relation(node, tuple(bindings), relation.offset_columns)


def _parse_arguments(tokens: TokenStream, name_index: int) -> dict[str, TokenSpan]:
    """Return the span of each argument of the window function at `name_index`, by parameter name.

    Arguments may be positional or named. Raise `SqlError` for one that is unknown, repeated, surplus or
    missing. Only `offset` is optional.
    """
    function_name = tokens.get_word(name_index)
    parameters = _PARAMETERS[function_name]
    spans = tokens.split(tokens.get_parentheses(name_index + 1).interior)
    # The keys after PARTITION BY need no parentheses, so their commas do not end the first argument.
    surplus_count = len(spans) - len(parameters)
    if surplus_count > 0 and tokens.has_word(spans[0], ("PARTITION BY",)):
        spans = [TokenSpan(spans[0].start, spans[surplus_count].stop), *spans[surplus_count + 1 :]]
    arguments = {}
    for parameter, span in zip(parameters, spans, strict=False):
        if tokens.get_word(span.start + 1) in NAMED_ARGUMENT_OPERATORS and span.length > 2:
            parameter = tokens.get_lowercase(span.start)
            if parameter not in parameters:
                message = f"{function_name} has no {parameter}.{suggest_name(parameter, parameters)}"
                raise tokens.create_error(span.start, message)
            span = span.skip(2)
        arguments[parameter] = span
    required_parameters = [parameter for parameter in parameters if parameter != "offset"]
    if len(arguments) != len(spans) or not arguments.keys() >= set(required_parameters):
        intervals = ", ".join(required_parameters[2:])
        if function_name == "SESSION":
            signature = f"input [PARTITION BY key], time_column, {intervals}"
        else:
            signature = f"input, time_column, {intervals} [, offset]"
        raise tokens.create_error(name_index, f"Write this as {function_name}({signature}).")
    return arguments


def _parse_data_argument(
    tokens: TokenStream, span: TokenSpan, *, is_session: bool
) -> tuple[TokenSpan, list[TokenSpan]]:
    """Return the spans of the input and of each key in `span`, `[TABLE] input [PARTITION BY keys]`.

    Raise `SqlError` if PARTITION BY has no keys, or `is_session` is false.
    """
    if tokens.get_word(span.start) == "TABLE" and span.length > 1:
        span = span.skip(1)
    partition_index = tokens.find_word(span, ("PARTITION BY",))
    if partition_index == span.stop:
        return span, []
    keys = TokenSpan(partition_index + 1, span.stop)
    if not is_session or not keys.length:
        message = "Only SESSION takes PARTITION BY, with its keys. Elsewhere, use GROUP BY."
        raise tokens.create_error(partition_index, message)
    if tokens.is_parenthesized(keys):
        keys = keys.interior
    return TokenSpan(span.start, partition_index), tokens.split(keys)


def _parse_time_argument(tokens: TokenStream, span: TokenSpan) -> int:
    """Return the token index of `column` in `span`, `[table.]column` or `DESCRIPTOR([table.]column)`.

    Raise `SqlError` for any other expression.
    """
    if tokens.get_word(span.start) == "DESCRIPTOR":
        span = tokens.get_parentheses(span.start + 1).interior
    is_qualified = span.length == 3 and tokens.get_word(span.start + 1) == "."
    if span.length != 1 and not is_qualified:
        message = "Expected a column. Compute the time in CREATE TABLE or a subquery."
        raise tokens.create_error(span.start, message)
    return span.stop - 1


def _bind_window_spec(
    tokens: TokenStream, context: SessionContext, arguments: Mapping[str, TokenSpan]
) -> WindowSpec:
    """Evaluate the interval `arguments` of a `TUMBLE`, `HOP` or `CUMULATE` call, in microseconds.

    The offset is reduced modulo the slide, or for cumulative windows modulo the size. Raise `SqlError` for an
    invalid interval, a size that is no multiple of the step, or over `MAX_WINDOWS_PER_ROW` windows per row.
    """
    slide_parameter = "size"
    for parameter in ("slide", "step"):
        if parameter in arguments:
            slide_parameter = parameter
    slide = evaluate_interval(tokens, context, arguments[slide_parameter], slide_parameter, min_micros=1)
    size = evaluate_interval(tokens, context, arguments["size"], "size", min_micros=1)
    offset = evaluate_interval(tokens, context, arguments["offset"], "offset") if "offset" in arguments else 0
    if slide_parameter == "step" and size % slide:
        message = (
            f"The size must be a multiple of the step, but the size is {format_duration(size)}"
            f" and the step is {format_duration(slide)}."
        )
        raise tokens.create_error(arguments["size"].start, message)
    is_cumulative = slide_parameter == "step" and size != slide
    window_spec = WindowSpec(slide, size, offset % (size if is_cumulative else slide), is_cumulative)
    if window_spec.max_windows_per_row > MAX_WINDOWS_PER_ROW:
        message = (
            f"Each row would lie in {window_spec.max_windows_per_row:,} windows;"
            f" the limit is {MAX_WINDOWS_PER_ROW:,}."
        )
        raise tokens.create_error(arguments[slide_parameter].start, message)
    return window_spec
