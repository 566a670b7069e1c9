"""A cast to a declared type preserves the value, or reports a bad row."""

from datetime import datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from support.sources import open_test_source, read_all, read_columns

from fedopt.errors import InputError


@pytest.mark.parametrize(
    ("valid_value", "invalid_value", "declared_type"),
    [
        (1.0, 0.5, pa.int64()),
        (1, 300, pa.int8()),
        (1, 2**60 + 1, pa.float64()),
        (1.25, 1.255, pa.decimal128(5, 2)),
        (Decimal("1.0"), Decimal("1.5"), pa.int32()),
        (1.0, 1e300, pa.float32()),
        (1, 2, pa.bool_()),
        ("1", "one", pa.int32()),
        ("1", "9" * 45, pa.decimal128(38, 0)),
        (1.0, 1e300, pa.decimal128(38, 0)),
        ("1.0", str(2**128 + 1), pa.int64()),
        (None, 1_700_000_000, pa.timestamp("us")),
        (datetime(2024, 1, 2), datetime(2024, 1, 2, 3), pa.date32()),
        (datetime(2024, 1, 2), datetime(2024, 1, 2, microsecond=1), pa.timestamp("ms")),
        ([1.0], [1.5], pa.list_(pa.int32())),
        ({"a": 1.0}, {"a": 1.5}, pa.struct({"a": pa.int32()})),
    ],
)
def test_lossy_cast_is_an_error_with_its_location(valid_value, invalid_value, declared_type):
    source = open_test_source(
        pa.table({"v": [valid_value] * 5 + [invalid_value, valid_value]}), {"v": declared_type}
    )
    with pytest.raises(InputError, match="the Arrow table t, row 6, column v: cannot read"):
        read_all(source, batch_rows=4)


def test_utc_offsets_in_text_are_applied():
    texts = ["2024-01-02 03:00:00+02", "2024-01-02T01:00:00.000000000Z", "2024-01-02 01:00"]
    actual = read_columns(pa.table({"v": texts}), {"v": pa.timestamp("us")})
    assert actual == {"v": [datetime(2024, 1, 2, 1)] * 3}
