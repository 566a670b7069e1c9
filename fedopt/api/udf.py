"""Python UDFs: their SQL types are derived from their annotations."""

import contextlib
import datetime as dt
import functools
import inspect
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from fedopt.common.duckdb_connection import PythonUdf, quote_name, run_query
from fedopt.errors import ExecutionError, OptionError, SqlError
from fedopt.plan.expressions import make_constant
from fedopt.plan.types import SqlType, from_arrow

type Functions = Mapping[str, Callable[..., object]] | Iterable[Callable[..., object]]

_SCALAR_TYPES: dict[object, str] = {
    bool: "BOOLEAN",
    int: "BIGINT",
    float: "DOUBLE",
    str: "VARCHAR",
    bytes: "BLOB",
    dt.datetime: "TIMESTAMP",
    dt.date: "DATE",
    dt.time: "TIME",
}
_ARRAY_TYPE_ALIASES = (
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("bool", "float32", "float64", "string", "binary", "date32", "timestamp[us]"),
)
_ARRAY_TYPES: dict[object, pa.DataType] = {
    type(pa.nulls(0, data_type)): data_type for data_type in map(pa.type_for_alias, _ARRAY_TYPE_ALIASES)
}
"""By the class of the array, such as `pa.DoubleArray`."""
_ANNOTATION_EXAMPLES = 'int, str | None, list[float], pa.DoubleArray or Annotated[pa.Array, "DECIMAL(9, 2)"]'


class _AnnotatedType(NamedTuple):
    """The type of a parameter or of the result."""

    sql: str
    is_array: bool = False
    is_nullable: bool = False


def parse_functions(functions: Functions | None) -> tuple[PythonUdf, ...]:
    """Validate the user's `functions` argument, and return each UDF as a function over Arrow arrays."""
    if functions is None:
        return ()
    if isinstance(functions, str) or not isinstance(functions, Iterable):
        raise OptionError("functions takes a list of functions, or a dict of them by name.")
    if isinstance(functions, Mapping):
        return tuple(_parse_function(str(name), function) for name, function in functions.items())
    return tuple(_parse_function(str(getattr(function, "__name__", "")), function) for function in functions)


def _parse_function(name: str, function: Callable[..., object]) -> PythonUdf:
    """Return `function` as the UDF `name`, in lower case, with SQL types from its annotations.

    Raises `OptionError` if `name` is not an identifier or is built into DuckDB, or if the signature has no
    positional parameter, has an unsupported annotation, or mixes scalars and Arrow arrays.
    """
    name = name.lower()
    if not callable(function) or not name.isidentifier():
        raise OptionError(
            f"functions takes functions with plain names, not {function!r}. A dict can name them."
        )
    if name in _list_builtin_functions():
        raise OptionError(f"DuckDB has a function {name} of its own. Give yours another name, with a dict.")
    try:
        signature = inspect.signature(function, eval_str=True)
    except (NameError, ValueError) as error:
        raise OptionError(f"Cannot read the annotations of {name}: {error}.") from error
    parameter_types = [
        _parse_annotation(parameter.annotation, f"the parameter {parameter.name} of {name}")
        for parameter in signature.parameters.values()
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    if not parameter_types:
        raise OptionError(f"{name} takes no argument. Pass a constant with params instead.")
    result_type = _parse_annotation(signature.return_annotation, f"the result of {name}")
    if any(parameter_type.is_array != result_type.is_array for parameter_type in parameter_types):
        raise OptionError(f"{name} must take and return either values or Arrow arrays, not some of each.")
    return PythonUdf(
        name,
        tuple(parameter_type.sql for parameter_type in parameter_types),
        result_type.sql,
        _vectorize_function(name, function, parameter_types, result_type),
        result_type.is_array,
    )


def _parse_annotation(annotation: object, label: str) -> _AnnotatedType:
    """Return the SQL type for the Python type `annotation` of a UDF's parameter or result.

    Raises `OptionError` if there is none. `label` names the annotated item in its message.
    """
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if isinstance(annotation, type) and annotation in _SCALAR_TYPES:
        return _AnnotatedType(_SCALAR_TYPES[annotation])
    if isinstance(annotation, type) and annotation in _ARRAY_TYPES:
        return _AnnotatedType(from_arrow(_ARRAY_TYPES[annotation]).name, is_array=True)
    if origin is types.UnionType:
        value_types = set(arguments) - {types.NoneType}
        if len(value_types) == 1:
            return _parse_annotation(value_types.pop(), label)._replace(is_nullable=True)
    if origin is list and arguments:
        return _AnnotatedType(f"{_parse_annotation(arguments[0], label).sql}[]")
    if typing.is_typeddict(annotation):
        hints = typing.get_type_hints(annotation, include_extras=True)
        fields = [f"{quote_name(name)} {_parse_annotation(hint, label).sql}" for name, hint in hints.items()]
        return _AnnotatedType(f"STRUCT({', '.join(fields)})")
    if origin is typing.Annotated and isinstance(arguments[1], str | pa.DataType):
        return _parse_explicit_type(arguments[0], arguments[1], label)
    raise OptionError(f"Annotate {label} with a type that SQL has, such as {_ANNOTATION_EXAMPLES}.")


def _parse_explicit_type(python_type: object, explicit_type: str | pa.DataType, label: str) -> _AnnotatedType:
    """Return the SQL type of `Annotated[python_type, explicit_type]`.

    `python_type` decides only `is_array` and `is_nullable`. Raises an `OptionError` that names `label` if
    `explicit_type` is invalid.
    """
    try:
        if isinstance(explicit_type, str):
            sql_type = make_constant(f"CAST(NULL AS {explicit_type})").type
        else:
            sql_type = from_arrow(explicit_type)
    except SqlError as error:
        raise OptionError(f"The type of {label} is wrong: {error}") from error
    is_array = isinstance(python_type, type) and issubclass(python_type, pa.Array | pa.ChunkedArray)
    return _AnnotatedType(sql_type.name, is_array, is_nullable=types.NoneType in typing.get_args(python_type))


def _vectorize_function(
    name: str,
    function: Callable[..., object],
    parameter_types: Sequence[_AnnotatedType],
    result_type: _AnnotatedType,
) -> Callable[..., pa.Array]:
    """Wrap the UDF `function` to take and return Arrow arrays, and to raise only `ExecutionError`.

    Unless `result_type.is_array`, it is called once per row, and a NULL for one of `parameter_types` that is
    not nullable gives NULL without a call. `name` is for error messages.
    """
    arrow_type = SqlType(result_type.sql).arrow
    required_indices = [index for index, parameter in enumerate(parameter_types) if not parameter.is_nullable]

    def call_per_row(*arrays: pa.Array) -> pa.Array:
        """Call `function` on each row of `arrays`, and return the results as an array.

        A row gives NULL without a call if an argument is NULL and its annotation does not allow None.
        """
        checked_indices = [index for index in required_indices if arrays[index].null_count]
        rows = zip(*(array.to_pylist() for array in arrays), strict=True)
        values = [
            None
            if checked_indices and any(row[index] is None for index in checked_indices)
            else function(*row)
            for row in rows
        ]
        if _contains_integer(arrow_type):  # If it is given an integer type, Arrow truncates fractions.
            with contextlib.suppress(OverflowError, pa.ArrowTypeError, pa.ArrowNotImplementedError):
                return pa.array(values).cast(arrow_type)
        return pa.array(values, arrow_type)

    call_on_arrays = function if result_type.is_array else call_per_row

    def compute_column(*columns: pa.Array | pa.ChunkedArray) -> pa.Array:
        """Apply the UDF to `columns`. Raises `ExecutionError` if it fails or changes the row count."""
        arrays = [_to_array(column) for column in columns]
        try:
            values = _to_array(call_on_arrays(*arrays)).cast(arrow_type)
        except Exception as error:
            raise ExecutionError(
                f"The function {name} failed with {type(error).__name__}: {error}"
            ) from error
        if len(values) != len(arrays[0]):
            raise ExecutionError(
                f"The function {name} gave {len(values):,} values for {len(arrays[0]):,} rows."
            )
        return values.cast(pa.json_()) if result_type.sql == "JSON" else values

    # DuckDB checks the number of parameters in the signature.
    parameters = [
        inspect.Parameter(f"_{index}", inspect.Parameter.POSITIONAL_ONLY)
        for index in range(len(parameter_types))
    ]
    compute_column.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return compute_column


def _contains_integer(data_type: pa.DataType) -> bool:
    """Return whether `data_type`, or a field nested in it at any depth, is an integer type."""
    if pa.types.is_integer(data_type):
        return True
    return any(_contains_integer(data_type.field(index).type) for index in range(data_type.num_fields))


def _to_array(values: object) -> pa.Array:
    """Return `values`, an Arrow array, a chunked array or a sequence, as one contiguous Arrow array."""
    if isinstance(values, pa.ChunkedArray):
        return values.combine_chunks()
    return values if isinstance(values, pa.Array) else pa.array(values)


@functools.cache
def _list_builtin_functions() -> frozenset[str]:
    """Return the names of DuckDB's built-in functions."""
    return frozenset(run_query("SELECT DISTINCT function_name FROM duckdb_functions()").column(0).to_pylist())
