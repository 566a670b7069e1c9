"""Compiles kernels with numba: once per machine, for one signature each, and free of the GIL."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, event, typing

# The parameter types of kernels. Arrays are C-contiguous.
INTEGER = types.int64
INTEGERS = types.Array(types.int64, 1, "C")
INT32S = types.Array(types.int32, 1, "C")
MATRIX = types.Array(types.int64, 2, "C")
BYTES = types.Array(types.uint8, 1, "C")
READ_INTEGERS = INTEGERS.copy(readonly=True)
READ_INT32S = INT32S.copy(readonly=True)
READ_MATRIX = MATRIX.copy(readonly=True)
READ_BYTES = BYTES.copy(readonly=True)
READ_BOOLEANS = types.Array(types.boolean, 1, "C", readonly=True)

# Kernels allocate nothing, so they need no reference counting, which would cost more than their work.
_COMPILE_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False}

unsigned = np.uint64
"""Casts an array index, so that numba emits no test for a negative one."""


def make_tuple_type(*element_types: object) -> object:
    """Return the kernel parameter type of a tuple with `element_types`."""
    return types.Tuple(element_types)


class _CompilationListener(event.Listener):  # type: ignore[misc]
    """Tells the user why start-up is slow when a kernel is not in the cache."""

    def on_start(self, _: object) -> None:
        """Log the compilation warning when numba starts its first compilation in this process."""
        _log_compilation_once()

    def on_end(self, _: object) -> None:
        pass


@functools.cache
def _log_compilation_once() -> None:
    logging.getLogger("fedopt").warning("Compiling kernels, which takes some seconds. Later runs reuse them.")


def compile_kernel[F: Callable[..., object]](*parameter_types: object) -> Callable[[F], F]:
    """Return a decorator that compiles a function for `parameter_types`, or loads it from the disk cache."""

    def compile_function(function: F) -> F:
        with event.install_listener("numba:compile", _CompilationListener()):
            try:
                compiled: F = numba.njit(parameter_types, cache=True, **_COMPILE_OPTIONS)(function)
            except RuntimeError:  # There is no writable directory for the cache.
                compiled = numba.njit(parameter_types, **_COMPILE_OPTIONS)(function)
        return compiled

    return compile_function


def compile_inline[F: Callable[..., object]](function: F) -> F:
    """Decorate a helper `function`, which is compiled into each kernel that calls it."""
    compiled: F = numba.njit(forceinline=True, **_COMPILE_OPTIONS)(function)
    return compiled


def _create_intrinsic(return_type: object, emit: Callable[[Any, Any], object]) -> Callable[[Any, int], int]:
    """Return a numba intrinsic `(array, index) -> return_type`, for use in kernels.

    `emit(builder, address)` generates its LLVM code from the address of `array[index]`, which is not checked.
    """

    def resolve_signature(_: object, array: Any, index: Any) -> tuple[object, object]:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> object:
            data = context.make_array(array)(context, builder, arguments[0]).data
            return emit(builder, builder.gep(data, [arguments[1]])) or context.get_dummy_value()

        return typing.signature(return_type, array, types.int64), generate_code

    intrinsic: Callable[[Any, int], int] = extending.intrinsic(resolve_signature)
    return intrinsic


def _emit_load(builder: Any, address: Any) -> object:
    """Emit the LLVM instruction for an unaligned 64-bit load from `address`, and return its value."""
    return builder.load(builder.bitcast(address, ir.IntType(64).as_pointer()), align=1)


def _emit_prefetch(builder: Any, address: Any) -> None:
    """Emit a call of `llvm.prefetch` that loads `address` into the data cache for reading."""
    int32 = ir.IntType(32)
    pointer = ir.IntType(8).as_pointer()
    function_type = ir.FunctionType(ir.VoidType(), [pointer, int32, int32, int32])
    function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    # The flags mean: for reading, with the highest locality, into the data cache.
    builder.call(function, [builder.bitcast(address, pointer), int32(0), int32(3), int32(1)])


load_word = _create_intrinsic(types.int64, _emit_load)
"""`load_word(array, index)` reads eight bytes at any alignment. All of them must lie inside `array`."""
prefetch = _create_intrinsic(types.void, _emit_prefetch)
"""`prefetch(array, index)` starts to load an element into the CPU cache. Any flat `index` is harmless."""
