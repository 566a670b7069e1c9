"""SQL fragments over the tables of `support.datasets`, from which `query_grammar` builds queries."""

KEYS = ["k", "s", "b", "n", "y + 0", "k % 2", "upper(s)"]
CONDITIONS = [
    "x > 0",
    "y >= x",
    "y = y",
    "y < 1",
    "s = 'a'",
    "s > 'A'",
    "b",
    "NOT b OR k IS NULL",
    "k IN (1, 3)",
    "x BETWEEN -2 AND 3",
    "s LIKE 'a%'",
    "n <> 0 AND 7 // n > 1",
    "coalesce(k, 2) = 2",
    "true",
]
NUMERIC_AGGREGATES = [
    "count(*)",
    "count(s)",
    "sum(x)",
    "sum(y)",
    "sum(n)",
    "sum(k)",
    "avg(x)",
    "avg(k)",
    "min(y)",
    "max(y)",
    "min(n)",
    "max(k)",
    "sum(x * k)",
    "sum(x) FILTER (WHERE b)",
    "count(*) FILTER (WHERE y > 0)",
    "median(x)",
    "count(DISTINCT s)",
    "max(x) - min(x)",
    "sum(CASE WHEN b THEN 1 ELSE 0 END)",
]
OTHER_AGGREGATES = [
    "var_pop(y)",
    "stddev(x)",
    "var_samp(k)",
    "max(s)",
    "min(ts)",
    "bool_or(b)",
    "bit_xor(n)",
    "sum(x::DECIMAL(9, 3))",
    "max(x::FLOAT)",
    "sum(n) // 2",
    "list(x ORDER BY x)",
]
WINDOW_SHAPES = [(5, 5), (1, 1), (2, 6), (2, 5), (4, 3), (1, 60), (10, 20)]
"""Pairs of slide and size, in seconds."""
STREAMS = ["events", "others"]
PER_WINDOW_QUERIES = [
    "SELECT coalesce(a.window_end, b.window_end) AS e, count(a.x), count(b.x) FROM a FULL JOIN b"
    " ON a.window_end = b.window_end AND a.k = b.k GROUP BY e",
    "SELECT window_end, k, a.x, b.s FROM a {outer} JOIN b USING (window_end, k)",
    "SELECT a.id, b.id FROM a {outer} JOIN b ON a.window_end = b.window_end + INTERVAL 2 SECONDS"
    " AND a.x < b.x - 6",
    "SELECT window_end, id FROM a WHERE x > (SELECT {aggregate} FROM b WHERE b.window_end = a.window_end)",
    "SELECT id, (SELECT count(*) FROM a o WHERE o.window_end = a.window_end AND o.x < a.x) AS below FROM a",
    "SELECT window_end, id FROM a WHERE"
    " {negation} EXISTS (FROM b WHERE b.window_end = a.window_end AND b.s = a.s)",
    "SELECT window_end, id, k"
    " {negation} IN (SELECT k FROM b WHERE b.window_end = a.window_end) AS found FROM a",
    "SELECT window_end, id FROM a WHERE (window_end, k) {negation} IN (SELECT window_end, k FROM b)",
    "SELECT window_end, id FROM a WHERE x >= ALL (SELECT x FROM b WHERE b.window_end = a.window_end)",
    "SELECT id, top FROM a, LATERAL (SELECT x AS top FROM b WHERE b.window_end = a.window_end"
    " ORDER BY x LIMIT 2)",
    "SELECT window_end, k, s, grouping(k, s), {aggregate} FROM a GROUP BY window_end, {sets} (k, s)",
    "SELECT window_end, k, {aggregate} FROM a GROUP BY GROUPING SETS ((window_end, k), (window_end))",
    "SELECT window_end, k FROM a {operation} SELECT window_end, k FROM b",
    "SELECT window_end, max(k) FROM (SELECT window_end, k FROM a {operation} SELECT window_end, n"
    " FROM b) GROUP BY 1",
    "SELECT DISTINCT window_end, s, b FROM a",
    "SELECT window_end, id, row_number() OVER (PARTITION BY window_end, s"
    " ORDER BY y, k DESC NULLS FIRST, id) AS r FROM a QUALIFY r < 3",
    "SELECT DISTINCT ON (window_end, k) window_end, k, x FROM a ORDER BY window_end, k, x DESC",
    "SELECT window_end, id FROM a QUALIFY {rank}() OVER (PARTITION BY window_end, b"
    " ORDER BY x DESC, id) <= 2",
    "SELECT window_end, k, {aggregate} AS v, {rank}() OVER (PARTITION BY window_end ORDER BY v, k) AS r"
    " FROM a"
    " GROUP BY window_end, k QUALIFY r < 3",
    "SELECT window_end, k, count(*) / sum(count(*)) OVER (PARTITION BY window_end) FROM a GROUP BY 1, 2",
    "SELECT id, lead(x) OVER w, ntile(2) OVER w FROM a WINDOW w AS (PARTITION BY window_end ORDER BY id)",
    "SELECT window_end, string_agg(s ORDER BY id DESC) FILTER (WHERE b), first(x), last(k) FROM a"
    " GROUP BY ALL",
    "SELECT window_end, b, list(id) FROM a GROUP BY window_end, ROLLUP (b)",
    "PIVOT (SELECT window_end, k, x FROM a) ON k IN (0, 1) USING sum(x) GROUP BY window_end",
    "SELECT a.id, b.id FROM a ASOF JOIN b ON a.window_end = b.window_end AND a.id > b.id",
    "SELECT window_end, k, count(*) AS c FROM a GROUP BY ALL ORDER BY window_end, c DESC, k",
    "SELECT window_end, unnest(list(DISTINCT k)) AS k FROM a GROUP BY window_end",
]
"""Queries over the windowed relations `a` and `b` that never combine rows of distant windows."""
PER_ROW_QUERIES = [
    "SELECT ts, id, unnest([k, n]) AS v FROM events",
    "SELECT ts, id, v FROM events, unnest(range(k)) AS numbers(v)",
    "SELECT ts, id, k AS v FROM events WHERE k {negation} IN (SELECT k FROM names WHERE k NOT NULL)",
    "SELECT ts, id, (SELECT count(*) FROM names WHERE names.k >= events.k) AS v FROM events",
    "SELECT ts, id, length(name) AS v FROM names RIGHT JOIN events {condition}",
    "SELECT ts, id, (to_json({{'a': [k, n]}}) ->> '$.a[1]')::BIGINT AS v FROM events",
    "SELECT ts, id, x::DECIMAL(8, 3) * k AS v FROM events",
    "SELECT ts, id, scaled(k) + halved(n) AS v FROM events WHERE x > $least",
    "SELECT ts, id, k AS v FROM above($least)",
    "SELECT ts, id, k AS v FROM events UNION ALL SELECT ts, -id, n FROM others WHERE b",
    "SELECT ts, id, k AS v FROM events UNION ALL BY NAME SELECT id, ts FROM others",
    "SELECT ts, id, k AS v FROM events UNION ALL SELECT DATE '1970-01-01', -1, 1",
]
"""Stateless queries that return an event time `ts` and a number `v`."""
ROW_FRAMES = [
    "",
    "ROWS UNBOUNDED PRECEDING",
    "ROWS 3 PRECEDING",
    "ROWS BETWEEN 5 PRECEDING AND 2 PRECEDING",
    "ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING",
    "ROWS CURRENT ROW",
    "RANGE CURRENT ROW",
    "ROWS 2 PRECEDING EXCLUDE CURRENT ROW",
    "GROUPS 2 PRECEDING",
]
TIME_FRAMES = [
    "",
    "RANGE INTERVAL 2 SECONDS PRECEDING",
    "RANGE CURRENT ROW",
    "RANGE INTERVAL 1 MONTH PRECEDING",
    "RANGE BETWEEN INTERVAL 30 SECONDS PRECEDING AND INTERVAL 1 SECOND PRECEDING",
    "RANGE BETWEEN UNBOUNDED PRECEDING AND INTERVAL 1 SECOND PRECEDING",
]
OVER_FUNCTIONS = [
    *(call for call in NUMERIC_AGGREGATES if ") - " not in call),
    "var_pop(x)",
    "bool_and(b)",
    "max(s)",
    "rank()",
]
"""Single calls that accept any OVER clause."""
POSITIONAL_FUNCTIONS = [
    "lag(x)",
    "lag(s, 2)",
    "lag(k, 1, -1)",
    "lag(n IGNORE NULLS)",
    "row_number()",
    "first_value(s)",
    "lag([k], 0)",
]
"""Calls whose result is deterministic only if the order has no ties."""
INTERVAL_CONDITIONS = [
    "b.ts BETWEEN a.ts - INTERVAL 2 SECONDS AND a.ts + INTERVAL 1 SECOND",
    "b.ts > a.ts AND b.ts < a.ts + INTERVAL 3 SECONDS",
    "a.ts >= b.ts + INTERVAL 1 SECOND AND a.ts - INTERVAL 20 SECONDS <= b.ts",
    "a.ts + INTERVAL 1 SECOND - b.ts BETWEEN INTERVAL 0 SECONDS AND INTERVAL 3 SECONDS",
    "b.ts <= a.ts AND b.ts > a.ts - INTERVAL 1 MONTH",
]
TIME_ZONES = ["Europe/Berlin", "America/St_Johns", "Asia/Kathmandu", "Australia/Lord_Howe"]
CALENDAR_WINDOWS = [
    "TUMBLE({}, ts, INTERVAL 1 DAY)",
    "TUMBLE({}, ts, INTERVAL 6 HOURS)",
    "TUMBLE({}, ts, INTERVAL 1 WEEK, INTERVAL 4 DAYS)",
    "HOP({}, ts, INTERVAL 2 DAYS, INTERVAL 3 DAYS)",
    "HOP({}, ts, INTERVAL 1 DAY, INTERVAL 3 DAYS)",
    "CUMULATE({}, ts, INTERVAL 8 HOURS, INTERVAL 1 DAY)",
]
