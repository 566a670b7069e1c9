"""Seeded input tables. Finite floats are multiples of 1/8, so a sum is exact in any order."""

import numpy as np
import pyarrow as pa

START_EPOCH_SECONDS = 1_377_986_400
NAMES_TABLE = pa.table(
    {"k": pa.array([0, 1, 1, None, 9], pa.int32()), "name": ["zero", "one", "uno", "none", "nine"]}
)
"""A dimension table for `generate_events`, with a duplicate key, a NULL key and an unmatched key."""


def make_timestamps(seconds, start=0):
    """Return the microsecond timestamps that are `seconds` after the Unix time `start`."""
    return pa.array((start * 10**6 + np.asarray(seconds) * 10**6).astype(np.int64), pa.timestamp("us"))


def generate_plug_readings(row_count=60, seconds=700, seed=0):
    """Return smart-plug readings in the DEBS 2014 schema, in event-time order over `seconds`."""
    random = np.random.default_rng(seed)
    keys = {
        name: random.integers(0, 2, row_count, np.int32) for name in ("plug_id", "household_id", "house_id")
    }
    return pa.table(
        {
            "ts": make_timestamps(np.sort(random.integers(0, seconds, row_count)), START_EPOCH_SECONDS),
            "value": random.integers(0, 800, row_count) / 8,
            "property": (random.random(row_count) < 0.8).astype(np.int32),
            **keys,
        }
    )


def generate_events(random, row_count):
    """Return events on both sides of the Unix epoch, with NULLs, NaN, gaps and out-of-order times."""

    def make_nullable_column(values, arrow_type=None):
        null_probability = random.choice([0, 0, 0.2, 0.9])
        is_null = random.random(row_count) < null_probability
        first_nullable_index = random.choice([0, row_count // 2])
        is_null[:first_nullable_index] = False
        return pa.array(values, arrow_type, mask=is_null)

    gaps = random.choice([0, 0.25, 1, 2, 40], row_count, p=[0.3, 0.3, 0.2, 0.18, 0.02])
    seconds = np.cumsum(gaps) - 20
    displacements = random.normal(0, random.choice([0, 3, 1000]), row_count)
    arrival_order = np.argsort(np.arange(row_count) + displacements)
    floats = random.integers(-40, 40, row_count) / 8
    special_floats = random.choice([np.nan, np.inf, -np.inf, -0.0], row_count)
    strings = ["", "a", "A", "a long key, of more than eight bytes", "é"]
    return pa.table(
        {
            "ts": make_timestamps(seconds[arrival_order]),
            "id": np.arange(row_count),
            "k": make_nullable_column(random.integers(0, 4, row_count), pa.int32()),
            "s": make_nullable_column(random.choice(strings, row_count)),
            "b": make_nullable_column(random.random(row_count) < 0.5),
            "n": make_nullable_column(random.choice([-3, 0, 1, 2, 7, 2**40], row_count), pa.int64()),
            "x": make_nullable_column(floats),
            "y": make_nullable_column(np.where(random.random(row_count) < 0.1, special_floats, floats[::-1])),
        }
    )
