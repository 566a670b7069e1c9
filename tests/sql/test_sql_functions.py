"""Scalar expressions, aggregate functions and grouping key types match the oracle on both engines."""

import numpy as np
import pytest
from support.datasets import NAMES_TABLE, generate_events
from support.oracle import assert_matches_oracle

INPUTS = {"events": generate_events(np.random.default_rng(11), 80), "names": NAMES_TABLE}
TUMBLE = "TUMBLE(events, ts, INTERVAL 10 SECONDS)"
HOP = "HOP(events, ts, INTERVAL 5 SECONDS, INTERVAL 10 SECONDS)"


@pytest.mark.parametrize(
    "expression",
    [
        "7 / 2",
        "k // 2",
        "-k",
        "k ** 2",
        "s || '!'",
        "len(s)",
        "left(s, 2)",
        "s[1:2]",
        "s.upper()",
        "s IS NOT NULL",
        "k NOT IN (1, 2)",
        "k NOT BETWEEN 1 AND 2",
        "s NOT LIKE 'a%'",
        "s ILIKE 'A'",
        "b IS NOT TRUE",
        "k IS DISTINCT FROM n",
        "CASE k WHEN 1 THEN 'one' END",
        "if(b, k, n)",
        "nullif(k, 1)",
        "TRY_CAST(s AS INT)",
        "x::DECIMAL(5, 2)",
        "x::FLOAT",
        "k::VARCHAR",
        "k::HUGEINT * 2",
        "k & 1",
        "k << 2",
        "extract(second FROM ts)",
        "date_trunc('minute', ts)",
        "ts + INTERVAL 1 DAY",
        "ts - INTERVAL (k) HOUR",
        "strftime(ts, '%M:%S')",
        "date_diff('second', ts, window_end)",
        "epoch_ms(ts)",
        "ts::DATE",
        "ts > '1970-01-01'",
        "ts AT TIME ZONE 'Asia/Tokyo'",
        "substring(s FROM 2 FOR 3)",
        "trim(BOTH 'a' FROM s)",
        "position('a' IN s)",
        "[k, n]",
        "{'a': k, 'b': s}",
        "({'a': k}).a",
        "struct_pack(k, z := s)",
        "MAP {'a': k}",
        "row(k, s)::TEXT",
        "list_transform([1, 2], lambda v: v + k)",
        "[v * k FOR v IN [1, 2] IF v > 1]",
        "log(abs(x) + 1)",
        "('{\"a\": ' || k || '}')::JSON ->> '$.a'",
        "regexp_replace(s, 'a', 'b')",
        "s ~ 'a.*'",
        "s SIMILAR TO 'a'",
        "s COLLATE nocase = 'a'",
        "greatest(x, y)",
        "'it''s'",
        "NULL::INT",
        "1e3",
        "1_000 + k",
        "round(x)",
        "try(1 // k)",
        "DATE '2020-01-01' + k",
        "concat(s, k)",
        "k IN [1, 2]",
        "2 ^ k",
        "-x ** 2",
        "x - -1",
        "s ^@ 'a'",
        "e'a\\tb'",
    ],
)
def test_scalar_expression_matches_oracle(expression):
    assert_matches_oracle(f"SELECT k, {expression} FROM {TUMBLE}", INPUTS)


@pytest.mark.parametrize(
    "expression",
    [
        "count()",
        "count(1)",
        "sum(1)",
        "sum(b)",
        "count(DISTINCT (k, s))",
        "quantile_cont(x, [0.25, 0.75])",
        "percentile_disc(0.5) WITHIN GROUP (ORDER BY x)",
        "string_agg(s, '|' ORDER BY s DESC)",
        "corr(x, k)",
        "first(x)",
        "last(s)",
        "list(k)",
        "list(k) FILTER (WHERE b)",
        "string_agg(s)",
        "any_value(n)",
        "histogram(k)",
        "max(window_end)",
        "max(s COLLATE nocase) = 'a'",
        "sum(DISTINCT k)",
        "min({'a': k})",
        "sum(n) // 7",
        "avg(x::DECIMAL(6, 3))",
        "avg(ts)",
        "max(k::UBIGINT)",
        "min(ts::DATE)",
        "count_if(b)",
    ],
)
def test_aggregate_matches_oracle(expression):
    assert_matches_oracle(
        f"SELECT window_start, {expression} FROM {HOP} GROUP BY window_start", INPUTS, batch_rows=4
    )


@pytest.mark.parametrize(
    "key",
    [
        "k::TINYINT",
        "k::UBIGINT",
        "k::HUGEINT",
        "x::DECIMAL(7, 3)",
        "y::FLOAT + 0",
        "ts::DATE",
        "ts::TIME",
        "ts::TIMESTAMPTZ",
        "encode(s)",
        "[k, n]",
        "{'s': s}",
        "to_hours(k)",
        "md5(s)::UUID",
        "k::BIT",
        "(['b', 'a'][k % 2 + 1])::ENUM('b', 'a')",
    ],
)
def test_grouping_key_of_any_type_matches_oracle(key):
    assert_matches_oracle(
        f"SELECT window_end, ({key})::TEXT AS key, count(*) FROM {HOP} GROUP BY window_end, {key}", INPUTS
    )
