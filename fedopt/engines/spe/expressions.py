"""Compiles scalar expressions to Arrow's compute kernels, wherever those give exactly DuckDB's results.

To support another function, add its compiler to `_CALL_COMPILERS`. A compiler takes a `Call`, raises
`_NoKernelError` for the types or arguments on which Arrow would differ, and returns a closure over a batch.
"""

import functools
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedopt.errors import ExecutionError, SqlError
from fedopt.execution.batch import Batch, ColumnarValue, broadcast_scalar, from_numpy, to_numpy
from fedopt.execution.timestamps import get_processing_time
from fedopt.plan.expressions import (
    Call,
    Column,
    Constant,
    Expression,
    build_function_syntax,
    find_common_type,
    to_sql,
)
from fedopt.plan.fallibility import can_fail, is_infallible_call
from fedopt.plan.types import BIGINT, BOOLEAN, DOUBLE, VARCHAR, SqlType
from fedopt.state.arrays import get_validity, to_validity_bitmap

type CompiledExpression = Callable[[Batch], ColumnarValue]
"""Returns the value of an expression for each row of a batch, or a scalar if it is the same for all."""

type _UnaryKernel = Callable[[ColumnarValue], ColumnarValue]
type _BinaryKernel = Callable[[ColumnarValue, ColumnarValue], ColumnarValue]

_MAX_INTEGER_DIGITS = 20
_MAX_DECIMAL_DIGITS = 38
_MAX_IN_ARGUMENTS = 16
_MAX_CASE_ARGUMENTS = 200
"""Each branch is a pass over all rows, and a level of recursion."""
_TICKS_PER_DAY = {"s": 86_400, "ms": 86_400 * 10**3, "us": 86_400 * 10**6}
# DuckDB's infinite timestamps and dates are these values and their negatives.
_INFINITE_TIMESTAMP = 2**63 - 1
_INFINITE_DATE = 2**31 - 1


class _NoKernelError(Exception):
    """Arrow has no kernel that computes an expression as DuckDB does."""


@functools.lru_cache(4096)
def compile_expression(expression: Expression) -> CompiledExpression | None:
    """Return a function that evaluates `expression` on a batch, or None if only DuckDB can evaluate it.

    The function raises `ExecutionError` if a kernel fails, as on integer overflow.
    """
    try:
        compiled_expression = _compile_as_type(expression, expression.type)
    except _NoKernelError, SqlError:
        return None

    def evaluate(batch: Batch) -> ColumnarValue:
        try:
            return compiled_expression(batch)
        except pa.ArrowInvalid as error:
            raise ExecutionError(f"Cannot compute {to_sql(expression)}: {error}.") from error

    return evaluate


def compile_supported_expression(expression: Expression) -> CompiledExpression:
    """Compile an `expression` that the planner has found the SPE to support."""
    compiled_expression = compile_expression(expression)
    assert compiled_expression, expression
    return compiled_expression


def _require_support(is_supported: bool) -> None:
    """Raise `_NoKernelError` unless `is_supported`."""
    if not is_supported:
        raise _NoKernelError


def _compile_as_type(expression: Expression, result_type: SqlType) -> CompiledExpression:
    """Compile `expression` with a cast to `result_type`. Raises `_NoKernelError` if that is unsupported."""
    match expression:
        case Constant():
            value = expression.evaluate(result_type)
            _require_support(value is not None and not pa.types.is_dictionary(value.type))
            return lambda _: value
        case Column():
            return _add_cast(lambda batch: batch.get_values(expression), expression.type, result_type)
        case Call():
            compile_call = _CALL_COMPILERS.get(expression.name, _compile_udf_call)
            return _add_cast(compile_call(expression), expression.type, result_type)


def _apply_kernel(kernel: Callable[..., ColumnarValue], *operands: CompiledExpression) -> CompiledExpression:
    """Return a compiled expression that calls `kernel` on the values of `operands` for a batch."""
    return lambda batch: kernel(*[operand(batch) for operand in operands])


def _compile_arguments(call: Call, argument_type: SqlType) -> list[CompiledExpression]:
    """Compile each argument of `call` with a cast to `argument_type`."""
    return [_compile_as_type(argument, argument_type) for argument in call.arguments]


def _add_cast(operand: CompiledExpression, source_type: SqlType, target_type: SqlType) -> CompiledExpression:
    """Return `operand` with a cast from `source_type` to `target_type`, if they differ.

    Raises `_NoKernelError` unless the cast is from a number other than `DECIMAL` to `DOUBLE`, from an integer
    or boolean to an integer, or from an integer to a decimal that holds any 64-bit integer.
    """
    if source_type == target_type:
        return operand
    is_to_double = (
        target_type == DOUBLE and source_type.is_number and not source_type.name.startswith("DECIMAL")
    )
    is_to_integer = (source_type.is_integer or source_type == BOOLEAN) and target_type.is_integer
    _require_support(
        is_to_double or is_to_integer or (source_type.is_integer and _is_wide_decimal(target_type))
    )
    options = pc.CastOptions(target_type.arrow, allow_float_truncate=is_to_double)
    return _apply_kernel(partial(pc.cast, options=options), operand)


def _is_wide_decimal(sql_type: SqlType) -> bool:
    """Return whether `sql_type` is a decimal that can hold any 64-bit integer."""
    return sql_type.is_decimal and sql_type.arrow.precision - sql_type.arrow.scale >= _MAX_INTEGER_DIGITS


def _compile_arithmetic(
    float_kernel: Callable[..., ColumnarValue],
    integer_kernel: Callable[..., ColumnarValue] | None,
    call: Call,
) -> CompiledExpression:
    """Compile `call` with `float_kernel` if its result is a float, or `integer_kernel` if a signed integer.

    `integer_kernel` must check for overflow, and is None if only floats are supported.
    """
    _require_support(all(argument.type.is_number for argument in call.arguments))
    if call.type.is_float:
        return _apply_kernel(float_kernel, *_compile_arguments(call, call.type))
    if integer_kernel is None:
        raise _NoKernelError
    _require_support(call.type.is_integer and pa.types.is_signed_integer(call.type.arrow))
    return _apply_kernel(integer_kernel, *_compile_arguments(call, call.type))


def _compile_integer_division(kernel: _BinaryKernel, call: Call) -> CompiledExpression:
    """Compile `//` or `%` by a positive constant, which cannot fail. Both engines round toward zero."""
    _require_support(call.type.is_integer and is_infallible_call(call))
    return _apply_kernel(kernel, *_compile_arguments(call, call.type))


def _compute_remainder(dividend: ColumnarValue, divisor: ColumnarValue) -> ColumnarValue:
    """Return the integer remainder of `dividend / divisor`, which has the sign of `dividend`."""
    return pc.subtract(dividend, pc.multiply(pc.divide(dividend, divisor), divisor))


def _is_non_nan_scalar(value: ColumnarValue) -> bool:
    """Return whether `value` is a scalar other than NaN. A NULL scalar qualifies."""
    return isinstance(value, pa.Scalar) and not (value.is_valid and math.isnan(value.as_py()))


def _is_float_less(left: ColumnarValue, right: ColumnarValue) -> ColumnarValue:
    """Return `left < right` as DuckDB does, where NaN is greater than any other number."""
    if _is_non_nan_scalar(right):
        return pc.less(left, right)
    is_not_less = pc.greater_equal(left, right)
    return pc.invert(is_not_less if _is_non_nan_scalar(left) else pc.or_(is_not_less, pc.is_nan(left)))


def _is_float_equal(left: ColumnarValue, right: ColumnarValue) -> ColumnarValue:
    """Return `left = right` as DuckDB does, where NaN equals itself."""
    if _is_non_nan_scalar(left) or _is_non_nan_scalar(right):
        return pc.equal(left, right)
    return pc.or_(pc.equal(left, right), pc.and_(pc.is_nan(left), pc.is_nan(right)))


class _ComparisonKernels(NamedTuple):
    default: _BinaryKernel
    for_floats: _BinaryKernel

    def select(self, operand_type: SqlType) -> _BinaryKernel:
        """Return the NaN-aware kernel if `operand_type` is a float, and otherwise Arrow's own."""
        return self.for_floats if operand_type.is_float else self.default


_COMPARISON_KERNELS = {
    "=": _ComparisonKernels(pc.equal, _is_float_equal),
    "<>": _ComparisonKernels(pc.not_equal, lambda left, right: pc.invert(_is_float_equal(left, right))),
    "<": _ComparisonKernels(pc.less, _is_float_less),
    ">": _ComparisonKernels(pc.greater, lambda left, right: _is_float_less(right, left)),
    "<=": _ComparisonKernels(pc.less_equal, lambda left, right: pc.invert(_is_float_less(right, left))),
    ">=": _ComparisonKernels(pc.greater_equal, lambda left, right: pc.invert(_is_float_less(left, right))),
}


def _is_plain_type(sql_type: SqlType) -> bool:
    """Return whether Arrow compares and selects values of `sql_type` as DuckDB does."""
    return sql_type.is_number or sql_type.is_temporal or sql_type in (VARCHAR, BOOLEAN)


def _resolve_comparison_type(call: Call) -> SqlType:
    """Return the common type in which the arguments of `call` are compared.

    Raises `_NoKernelError` if Arrow might compare values of that type differently from DuckDB.
    """
    operand_type = find_common_type(*call.arguments)
    _require_support(_is_plain_type(operand_type))
    if operand_type.is_decimal and operand_type.name != "HUGEINT":
        # DuckDB may compare decimals of different types in a wider type than it would give a value.
        _require_support(operand_type.arrow.precision < _MAX_DECIMAL_DIGITS)
    return operand_type


def _compile_comparison(call: Call) -> CompiledExpression:
    """Compile the comparison `call`, with both arguments cast to their common type.

    Raises `_NoKernelError` if Arrow might compare that type differently from DuckDB.
    """
    operand_type = _resolve_comparison_type(call)
    kernel = _COMPARISON_KERNELS[call.name].select(operand_type)
    return _apply_kernel(kernel, *_compile_arguments(call, operand_type))


def _compile_in_list(call: Call) -> CompiledExpression:
    """Compile `value IN (...)` as a disjunction of equalities, for at most `_MAX_IN_ARGUMENTS` arguments."""
    operand_type = _resolve_comparison_type(call)
    _require_support(len(call.arguments) <= _MAX_IN_ARGUMENTS)
    _require_safe_eager_evaluation(call)
    is_equal = _COMPARISON_KERNELS["="].select(operand_type)

    def is_in_list(value: ColumnarValue, *elements: ColumnarValue) -> ColumnarValue:
        return functools.reduce(pc.or_kleene, (is_equal(value, element) for element in elements))

    return _apply_kernel(is_in_list, *_compile_arguments(call, operand_type))


def _require_safe_eager_evaluation(call: Call) -> None:
    """Raise `_NoKernelError` if any argument of `call` after the first can fail.

    Arrow evaluates all arguments, where DuckDB short-circuits.
    """
    _require_support(not any(map(can_fail, call.arguments[1:])))


def _compile_reduction(kernel: _BinaryKernel, call: Call) -> CompiledExpression:
    """Compile `call` as a left fold of `kernel` over its arguments."""
    _require_safe_eager_evaluation(call)
    _require_support(_is_plain_type(call.type))
    return _apply_kernel(
        lambda *values: functools.reduce(kernel, values), *_compile_arguments(call, call.type)
    )


def _compile_case(call: Call) -> CompiledExpression:
    """Compile a `CASE` whose arguments are condition and value pairs, followed by the `ELSE` value."""
    _require_safe_eager_evaluation(call)
    _require_support(_is_plain_type(call.type) and len(call.arguments) <= _MAX_CASE_ARGUMENTS)
    *branches, else_value = call.arguments
    result = _compile_as_type(else_value, call.type)
    for condition, value in reversed(list(zip(branches[::2], branches[1::2], strict=True))):
        result = _apply_kernel(
            _choose_branch, _compile_as_type(condition, BOOLEAN), _compile_as_type(value, call.type), result
        )
    return result


def _choose_branch(
    condition: ColumnarValue, value: ColumnarValue, else_value: ColumnarValue
) -> ColumnarValue:
    """Return `value` where `condition` is true, and `else_value` where it is false or NULL."""
    return pc.if_else(pc.and_kleene(condition, pc.is_valid(condition)), value, else_value)


def _compile_unary(
    kernel: _UnaryKernel, supports_type: Callable[[SqlType], bool], call: Call
) -> CompiledExpression:
    """Compile `call` as `kernel` on its only argument, whose type `supports_type` must accept."""
    _require_support(len(call.arguments) == 1 and supports_type(call.arguments[0].type))
    return _apply_kernel(kernel, *_compile_arguments(call, call.arguments[0].type))


def _compile_epoch_conversion(micros_per_unit: int, call: Call) -> CompiledExpression:
    """Compile a conversion from an integer count of units since the Unix epoch to a timestamp."""
    _require_support(len(call.arguments) == 1 and call.arguments[0].type.is_integer)
    scale = Constant(str(micros_per_unit), BIGINT).evaluate()

    def to_timestamp(unit_count: ColumnarValue) -> ColumnarValue:
        return pc.cast(pc.multiply_checked(unit_count, scale), call.type.arrow)

    return _apply_kernel(to_timestamp, *_compile_arguments(call, BIGINT))


def _compile_cast(call: Call) -> CompiledExpression:
    """Compile the `CAST` `call`, such as a numeric one or a timestamp without time zone to `DATE`.

    Raises `_NoKernelError` if the SPE does not support the conversion.
    """
    (operand,) = call.arguments
    if call.type.name == "DATE" and operand.type.name in ("TIMESTAMP", "TIMESTAMP_MS", "TIMESTAMP_S"):
        return _apply_kernel(_truncate_to_date, _compile_as_type(operand, operand.type))
    return _compile_as_type(operand, call.type)


def _truncate_to_date(values: ColumnarValue) -> ColumnarValue:
    """Return the timestamps `values` rounded down to dates, preserving NULLs and infinities."""
    timestamps = broadcast_scalar(values, 1)
    ticks = to_numpy(timestamps, np.int64)
    days = (ticks // _TICKS_PER_DAY[timestamps.type.unit]).astype(np.int32)
    days[ticks == _INFINITE_TIMESTAMP] = _INFINITE_DATE
    days[ticks == -_INFINITE_TIMESTAMP] = -_INFINITE_DATE
    dates = from_numpy(days, pa.date32(), to_validity_bitmap(get_validity(timestamps)))
    return dates[0] if isinstance(values, pa.Scalar) else dates


def _compile_struct_field(call: Call) -> CompiledExpression:
    """Compile the field access `struct.name` in `call`, matching the name case-insensitively.

    Raises `_NoKernelError` unless exactly one field matches and has the type of `call`, or if that type
    contains a `UNION`.
    """
    (struct,) = call.arguments
    struct_type = struct.type.arrow
    _require_support(pa.types.is_struct(struct_type))
    # Arrow aborts if it has to give a union the struct's NULLs.
    _require_support("UNION(" not in call.type.name)
    field_name = call.syntax[1][3:-1].replace('""', '"').lower()  # The syntax ends with `)."name"`.
    indices = [index for index, field in enumerate(struct_type) if field.name.lower() == field_name]
    _require_support(len(indices) == 1 and struct_type[indices[0]].type == call.type.arrow)
    return _apply_kernel(partial(pc.struct_field, indices=indices), _compile_as_type(struct, struct.type))


def _compile_udf_call(call: Call) -> CompiledExpression:
    """Compile a call of a vectorized UDF. Raises `_NoKernelError` if `call` is any other function.

    The UDF receives whole batches. DuckDB would pass it 2,048 rows at a time, which takes longer than most
    array functions do.
    """
    macros = dict(call.context.macros)
    functions_by_syntax = {
        tuple(build_function_syntax(function.name, len(function.parameters))): function
        for function in call.context.functions
        if function.is_vectorized and function.name not in macros
    }
    _require_support(call.syntax in functions_by_syntax)
    function = functions_by_syntax[call.syntax]
    parameter_types = [SqlType(name) for name in function.parameters]
    for sql_type in (*parameter_types, call.type):
        _require_support(sql_type.is_float or sql_type.is_integer or sql_type in (VARCHAR, BOOLEAN))
    operands = list(map(_compile_as_type, call.arguments, parameter_types, strict=True))

    def evaluate(batch: Batch) -> ColumnarValue:
        if not batch.length:
            return pa.nulls(0, call.type.arrow)
        return function.compute(*(broadcast_scalar(operand(batch), batch.length) for operand in operands))

    return evaluate


def _compile_processing_time(call: Call) -> CompiledExpression:
    """Compile `proctime()`, which reads the processing time once per batch and returns it as a scalar."""
    return lambda _: from_numpy(np.array([get_processing_time()]), call.type.arrow)[0]


_CALL_COMPILERS: dict[str, Callable[[Call], CompiledExpression]] = {
    **dict.fromkeys(_COMPARISON_KERNELS, _compile_comparison),
    "+": partial(_compile_arithmetic, pc.add, pc.add_checked),
    "-": partial(_compile_arithmetic, pc.subtract, pc.subtract_checked),
    "*": partial(_compile_arithmetic, pc.multiply, pc.multiply_checked),
    "/": partial(_compile_arithmetic, pc.divide, None),
    "negate": partial(_compile_arithmetic, pc.negate, pc.negate_checked),
    "abs": partial(_compile_arithmetic, pc.abs, pc.abs_checked),
    "sqrt": partial(_compile_arithmetic, pc.sqrt, None),
    "//": partial(_compile_integer_division, pc.divide),
    "%": partial(_compile_integer_division, _compute_remainder),
    "and": partial(_compile_reduction, pc.and_kleene),
    "or": partial(_compile_reduction, pc.or_kleene),
    "coalesce": partial(_compile_reduction, pc.coalesce),
    "not": partial(_compile_unary, pc.invert, lambda sql_type: sql_type == BOOLEAN),
    "is null": partial(_compile_unary, pc.is_null, lambda sql_type: not sql_type.name.startswith("UNION")),
    "isnan": partial(_compile_unary, pc.is_nan, lambda sql_type: sql_type.is_float),
    "floor": partial(_compile_unary, pc.floor, lambda sql_type: sql_type.is_float),
    "ceil": partial(_compile_unary, pc.ceil, lambda sql_type: sql_type.is_float),
    "member": _compile_struct_field,
    "proctime": _compile_processing_time,
    "in": _compile_in_list,
    "case": _compile_case,
    "cast": _compile_cast,
    "to_timestamp": partial(_compile_epoch_conversion, 1_000_000),
    "epoch_ms": partial(_compile_epoch_conversion, 1_000),
}
