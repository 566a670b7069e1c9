"""Measures state by finding the arrays that it consists of."""

import gc
from functools import partial
from types import ModuleType

import numpy as np
import pyarrow as pa

from fedopt.common.stored_schema import find_stored_type


def measure_reachable_arrays(root: object) -> int:
    """Return the bytes of the numpy and Arrow arrays that `root` reaches through attributes and containers.

    Plan objects and modules hold no state, and callables may be the user's, so none is searched. A callable
    that holds state must be a `partial` with that state among its positional arguments.
    """
    total_bytes = 0
    visited_ids = set()
    pending = [root]
    while pending:
        value = pending.pop()
        if id(value) in visited_ids:
            continue
        visited_ids.add(id(value))
        if isinstance(value, np.ndarray | pa.Array):
            total_bytes += value.nbytes
        elif isinstance(value, partial):
            pending.extend(value.args)
        elif not (callable(value) or isinstance(value, ModuleType) or find_stored_type(type(value))):
            pending.extend(gc.get_referents(value))
    return total_bytes
