"""Converts fixed-width Arrow values to numpy arrays that kernels can hash and compare, and back."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedopt.execution.batch import Integers, from_numpy, to_numpy, unpack_bits
from fedopt.state.arrays import pack_bits
from fedopt.state.jit import INTEGERS, READ_INTEGERS, compile_kernel

_SIGN_BIT = -(2**63)
_INFINITY_BITS, _NAN_BITS = np.array([np.inf, np.nan]).view(np.int64).tolist()


def get_dtype(arrow_type: pa.DataType) -> np.dtype:
    """Return the numpy type of the values of `arrow_type`. Those wider than 64 bits are opaque bytes."""
    if pa.types.is_boolean(arrow_type):
        return np.dtype(np.bool_)
    if pa.types.is_floating(arrow_type):
        type_code = "f"
    elif arrow_type.byte_width > 8:
        type_code = "V"
    elif pa.types.is_unsigned_integer(arrow_type):
        type_code = "u"
    else:
        type_code = "i"
    return np.dtype(f"{type_code}{arrow_type.byte_width}")


def get_raw_values(array: pa.Array) -> NDArray[np.generic]:
    """Return the fixed-width `array` in numpy, possibly as a read-only view. A NULL's value is arbitrary."""
    if pa.types.is_boolean(array.type):
        return unpack_bits(array.buffers()[1], array)
    return to_numpy(array, get_dtype(array.type))


def to_float64(array: pa.Array, *, copy: bool) -> NDArray[np.float64]:
    """Return the numbers in `array` as doubles, with an arbitrary value for each NULL.

    Unless `copy`, the result may be a read-only view.
    """
    with np.errstate(invalid="ignore"):  # A NULL's slot may hold a signalling NaN.
        return get_raw_values(array).astype(np.float64, copy=copy)


def get_canonical_values(array: pa.Array) -> NDArray[np.generic]:
    """Return `array` in numpy with one zero and one NaN, so that equal SQL values have equal bytes.

    The result may be a read-only view, and a NULL's value is arbitrary.
    """
    values = get_raw_values(array)
    if values.dtype.kind != "f":
        return values
    with np.errstate(invalid="ignore"):  # A NULL's slot may hold a signalling NaN.
        floats: NDArray[np.floating] = np.add(values, 0)
    floats[np.isnan(floats)] = np.nan
    return floats


def encode_sort_keys(array: pa.Array) -> Integers:
    """Return integers that sort like the values of `array`, which have at most 64 bits. NaN sorts last."""
    values = get_raw_values(array)
    if values.dtype.kind != "f":
        return convert_sort_key_bits(values.astype(np.int64, copy=False), array.type)
    with np.errstate(invalid="ignore"):
        float_bits = values.astype(np.float64, copy=False).view(np.int64)
    sort_keys = np.empty_like(float_bits)
    _encode_float_sort_keys(float_bits, sort_keys)
    return sort_keys


@compile_kernel(READ_INTEGERS, INTEGERS)
def _encode_float_sort_keys(float_bits: Integers, sort_keys: Integers) -> None:
    """Write to `sort_keys` integers that sort like the doubles whose bit patterns are `float_bits`.

    -0.0 and 0.0 get the same key, and all NaNs get one key that sorts last.
    """
    for row in range(len(float_bits)):
        magnitude = float_bits[row] & ~_SIGN_BIT
        sort_key = ~magnitude if float_bits[row] < 0 and magnitude else magnitude
        sort_keys[row] = _NAN_BITS if magnitude > _INFINITY_BITS else sort_key


def convert_sort_key_bits(bits: Integers, arrow_type: pa.DataType) -> Integers:
    """Convert the bits of values of `arrow_type` to sort keys, or back: the function is its own inverse."""
    if pa.types.is_floating(arrow_type):
        return bits ^ ((bits >> 63) & ~_SIGN_BIT)
    return bits ^ _SIGN_BIT if arrow_type == pa.uint64() else bits


def to_arrow(
    values: NDArray[np.generic], arrow_type: pa.DataType, validity_bitmap: pa.Buffer | None
) -> pa.Array:
    """Return `values` as an array of `arrow_type`, casting them to its width."""
    if pa.types.is_boolean(arrow_type):
        buffers = [validity_bitmap, pack_bits(values.astype(np.bool_))]
        return pa.Array.from_buffers(arrow_type, len(values), buffers)
    return from_numpy(values.astype(get_dtype(arrow_type), copy=False), arrow_type, validity_bitmap)
