"""Generates deterministic, append-only queries over the tables of `support.datasets`.

A seed identifies a query, so reordering the random draws changes the query of every seed.
"""

from support.query_templates import (
    CALENDAR_WINDOWS,
    CONDITIONS,
    INTERVAL_CONDITIONS,
    KEYS,
    NUMERIC_AGGREGATES,
    OTHER_AGGREGATES,
    OVER_FUNCTIONS,
    PER_ROW_QUERIES,
    PER_WINDOW_QUERIES,
    POSITIONAL_FUNCTIONS,
    ROW_FRAMES,
    STREAMS,
    TIME_FRAMES,
    TIME_ZONES,
    WINDOW_SHAPES,
)


class RandomSqlGenerator:
    """The base of the query generators. `random` is a NumPy `Generator`."""

    def __init__(self, random):
        self.random = random

    def choose_one(self, options):
        return options[self.random.integers(len(options))]

    def choose_subset(self, options, min_count, max_count):
        """Return from `min_count` to `max_count` of `options`, inclusive, in random order."""
        count = self.random.integers(min_count, max_count + 1)
        return [options[index] for index in self.random.permutation(len(options))[:count]]


class WindowedQueryGenerator(RandomSqlGenerator):
    """Generates window aggregations, OVER aggregations and joins that are bounded in event time."""

    def generate_query(self):
        """Return a query. One that contains `$least` needs the macros and UDF of `generated_cases`."""
        # A production is listed several times to make it more likely.
        frequent_productions = [
            self._generate_window_aggregate,
            self._generate_per_window_query,
            self._generate_per_window_query,
            self._generate_over_query,
            self._generate_interval_join,
        ]
        productions = [
            *frequent_productions * 2,
            self._generate_lookup_join,
            self._generate_join_of_aggregates,
            self._generate_window_join,
            self._generate_join_with_aggregate,
            self._generate_projection,
            self._generate_cascaded_windows,
            self._generate_session_aggregate,
            self._generate_session_aggregate,
            self._generate_lag_over_sessions,
            self._generate_top_n,
            self._generate_per_row_query,
            self._generate_per_row_query,
            self._generate_over_on_aggregate,
            self._generate_deduplication,
            self._generate_join_on_window_bounds,
            self._generate_asof_join,
            self._generate_asof_join,
            self._generate_union_of_aggregates,
        ]
        return self.choose_one(productions)()

    def generate_time_zone_queries(self):
        """Return a query with windows in local time, and its equivalent for the oracle, which uses UTC."""
        time_zone = self.choose_one(TIME_ZONES)
        window = self.choose_one(CALENDAR_WINDOWS)
        bound = "window_end" if self.random.random() < 0.5 else "window_start"
        if "CUMULATE" in window:
            bound = "window_end"
        query = f"SELECT {bound}, k, {self.choose_one(NUMERIC_AGGREGATES)} FROM {{}} GROUP BY ALL"
        # The view spreads the events over several days, around Europe's change to daylight saving time.
        preamble = f"""SET TimeZone = '{time_zone}'; CREATE VIEW stretched AS
            FROM events SELECT * REPLACE (to_timestamp(1711800000 + epoch(ts) * 7200) AS ts);"""
        local_cte = "WITH local AS (SELECT * REPLACE (ts::TIMESTAMP AS ts) FROM stretched) "
        local_windows = f"(SELECT * REPLACE ({bound}::TIMESTAMPTZ AS {bound}) FROM {window.format('local')})"
        sql = preamble + query.format(window.format("stretched"))
        oracle_sql = preamble + local_cte + query.format(local_windows)
        return sql, oracle_sql

    def _generate_window(self, table="events", time_column="ts"):
        """Return a call of SESSION, CUMULATE, TUMBLE or HOP."""
        slide, size = self.choose_one(WINDOW_SHAPES)
        offset = self.choose_one(["", "", ", INTERVAL 1 SECOND"])
        if self.random.random() < 0.15:
            partition = ""
            if table in STREAMS:
                partition = self.choose_one(["", " PARTITION BY k", " PARTITION BY (s, b)"])
            gap = self.choose_one([250, 1000, 3000])
            return f"SESSION({table}{partition}, {time_column}, INTERVAL {gap} MILLISECONDS)"
        intervals = f"INTERVAL {slide} SECONDS, INTERVAL {size} SECONDS{offset}"
        if size % slide == 0 and self.random.random() < 0.3:
            return f"CUMULATE({table}, {time_column}, {intervals})"
        if slide == size:
            return f"TUMBLE({table}, {time_column}, INTERVAL {size} SECONDS{offset})"
        return f"HOP({table}, {time_column}, {intervals})"

    def _generate_fixed_size_window(self, table="events"):
        """Return a call of TUMBLE or HOP, whose windows are identified by either bound alone."""
        while True:
            window = self._generate_window(table)
            if window.startswith(("TUMBLE", "HOP")):
                return window

    def _generate_predicate(self):
        return " AND ".join(f"({condition})" for condition in self.choose_subset(CONDITIONS, 1, 2))

    def _generate_partition_clause(self):
        keys = self.choose_subset([*KEYS, "[k]"], 0, 2)
        return f"PARTITION BY {', '.join(keys)}" if keys else ""

    def _generate_join_keys(self):
        """Return up to two equalities between `a` and `b`, each followed by AND."""
        return "".join(f"a.{key} = b.{key} AND " for key in self.choose_subset(["k", "s", "b", "y"], 0, 2))

    def _generate_aggregate_subquery(self, key, *, has_fixed_size=True):
        """Return a window aggregation with the columns `window_start`, `window_end`, `key` and `v`."""
        table = self.choose_one(["events", "events", "others"])
        window = self._generate_fixed_size_window(table) if has_fixed_size else self._generate_window(table)
        return (
            f"(SELECT window_start, window_end, {key} AS key, {self.choose_one(NUMERIC_AGGREGATES)} AS v"
            f" FROM {window} WHERE {self._generate_predicate()} GROUP BY ALL)"
        )

    def _wrap_in_outer_query(self, subquery):
        """Return a query over `subquery`, which must have an event time `ts` and a number `v`."""
        outer_queries = [
            "FROM step",
            f"SELECT window_end, count(*), max(v) FROM {self._generate_window('step')} GROUP BY ALL",
            "SELECT ts, count(v) OVER (ORDER BY ts RANGE INTERVAL 3 SECONDS PRECEDING) FROM step",
        ]
        return f"WITH step AS ({subquery}) {self.choose_one(outer_queries)}"

    def _generate_window_aggregate(self):
        window = self._generate_window()
        min_bound_count = 1 if "HOP" in window else 2
        columns = [
            *self.choose_subset(["window_start", "window_end", "window_time"], min_bound_count, 2),
            *self.choose_subset(KEYS, 0, 3),
            *self.choose_subset(NUMERIC_AGGREGATES + OTHER_AGGREGATES, 1, 3),
        ]
        having = self.choose_one(["", "", "HAVING count(*) > 1", "HAVING sum(k) > 2 OR max(y) > 1"])
        predicate = self._generate_predicate()
        return f"SELECT {', '.join(columns)} FROM {window} WHERE {predicate} GROUP BY ALL {having}"

    def _generate_lookup_join(self):
        join_type = self.choose_one(["", "LEFT", "SEMI", "ANTI"])
        residual = self.choose_one(["", "AND name <> 'one'", "AND length(name) > x"])
        key = "e.k" if join_type in ("SEMI", "ANTI") else "name"
        return (
            f"SELECT window_end, {key}, sum(x), count(*) FROM {self._generate_window()} e"
            f" {join_type} JOIN names ON e.k = names.k {residual} GROUP BY ALL"
        )

    def _generate_join_of_aggregates(self):
        key = self.choose_one(KEYS)
        input_count = self.choose_one([2, 2, 3, 4])
        bounds = ["window_end"] * 3 + ["window_start"]
        from_clause = f"FROM {self._generate_aggregate_subquery(key)} t0"
        for index in range(1, input_count):
            left = f"t{self.random.integers(index)}"
            right = f"t{index}"
            right_bound = self.choose_one(bounds)
            left_bound = self.choose_one(bounds)
            residual = self.choose_one(["", "", f"AND {right}.v >= {left}.v"])
            from_clause += (
                f" JOIN {self._generate_aggregate_subquery(key)} {right}"
                f" ON {right}.{right_bound} = {left}.{left_bound} AND {right}.key = {left}.key {residual}"
            )
        columns = ", ".join(f"t{index}.v AS v{index}" for index in range(input_count))
        return f"SELECT t0.window_end, t0.key, {columns} {from_clause}"

    def _generate_window_join(self):
        join_type = self.choose_one(["", "", "LEFT", "SEMI", "ANTI"])
        key = self.choose_one(["k", "s", "n"])
        columns = "l.window_end, l.x" if join_type in ("SEMI", "ANTI") else "l.window_start, l.x, r.s"
        return (
            f"SELECT {columns} FROM {self._generate_window()} l"
            f" {join_type} JOIN {self._generate_window(self.choose_one(STREAMS))} r"
            f" ON l.window_end = r.window_end AND l.{key} = r.{key} AND l.b AND r.x > 2"
        )

    def _generate_join_with_aggregate(self):
        window = self._generate_fixed_size_window()
        predicate = self._generate_predicate()
        bound = self.choose_one(["window_end", "window_start"])
        aggregate_input = self.choose_one(["w", self._generate_fixed_size_window()])
        return (
            f"WITH w AS (FROM {window} WHERE {predicate}),"
            f" m AS (SELECT {bound} AS window_end, max(x) - 1 AS bar FROM {aggregate_input} GROUP BY ALL)"
            " SELECT window_end, count(*) FROM w JOIN m USING (window_end) WHERE y > bar GROUP BY ALL"
        )

    def _generate_cascaded_windows(self):
        outer_window = self._generate_window("first_level", self.choose_one(["window_start", "window_end"]))
        subquery = self._generate_aggregate_subquery(self.choose_one(KEYS))
        key = self.choose_one(["key, ", ""])
        return (
            f"WITH first_level AS {subquery}"
            f" SELECT window_end, {key} max(v), count(*) FROM {outer_window} GROUP BY ALL"
        )

    def _generate_projection(self):
        table = self.choose_one(["events", self._generate_window()])
        return f"SELECT *, x * 2 - k AS z FROM {table} WHERE {self._generate_predicate()}"

    def _generate_session_aggregate(self):
        keys = self.choose_one(["k", "s, b", "n"])
        bounds = self.choose_one(["window_start", "window_end", "window_start, window_time"])
        aggregates = ", ".join(self.choose_subset(NUMERIC_AGGREGATES + OTHER_AGGREGATES, 0, 3))
        return (
            f"SELECT {keys}, {bounds}, {aggregates} FROM SESSION(events PARTITION BY ({keys}), ts,"
            f" INTERVAL {self.choose_one([1, 2, 10])} SECONDS) GROUP BY ALL"
        )

    def _generate_lag_over_sessions(self):
        return (
            "SELECT k, window_end, window_start - lag(window_end) OVER (PARTITION BY k ORDER BY window_start)"
            " FROM SESSION(events PARTITION BY k, ts, INTERVAL 1 SECOND) GROUP BY k, window_start, window_end"
        )

    def _generate_per_window_query(self):
        window_template = self._generate_window("{}")
        left_window = window_template.format("events")
        if self.random.random() < 0.7:
            right_window = window_template.format("others")
        else:
            right_window = self._generate_window("others")
        predicate = self._generate_predicate()
        query = self.choose_one(PER_WINDOW_QUERIES).format(
            outer=self.choose_one(["LEFT", "RIGHT", "FULL"]),
            aggregate=self.choose_one(NUMERIC_AGGREGATES),
            negation=self.choose_one(["", "NOT"]),
            sets=self.choose_one(["ROLLUP", "CUBE"]),
            operation=self.choose_one(["UNION", "EXCEPT", "INTERSECT"]) + self.choose_one(["", " ALL"]),
            rank=self.choose_one(["row_number", "rank", "dense_rank"]),
        )
        return f"WITH a AS (FROM {left_window} WHERE {predicate}), b AS (FROM {right_window}) {query}"

    def _generate_per_row_query(self):
        negation = self.choose_one(["", "NOT"])
        condition = self.choose_one(["USING (k)", "ON names.k = events.k"])
        query = self.choose_one(PER_ROW_QUERIES).format(negation=negation, condition=condition)
        return self._wrap_in_outer_query(query)

    def _generate_over_query(self):
        partition = self._generate_partition_clause()
        order = self.choose_one(["ts, id", "ts, k DESC, id", "ts"])
        has_ties = order == "ts"
        functions = OVER_FUNCTIONS if has_ties else OVER_FUNCTIONS + POSITIONAL_FUNCTIONS * 3
        frames = TIME_FRAMES if has_ties else ROW_FRAMES
        columns = []
        for index in range(self.choose_one([1, 1, 2, 3])):
            if self.random.random() >= 0.8:
                partition = self._generate_partition_clause()
            function = self.choose_one(functions)
            frame = self.choose_one(frames)
            columns.append(f"{function} OVER ({partition} ORDER BY {order} {frame}) AS v{index or ''}")
        query = f"SELECT ts, id, {', '.join(columns)} FROM events WHERE {self._generate_predicate()}"
        return self._wrap_in_outer_query(query)

    def _generate_over_on_aggregate(self):
        function = self.choose_one(["lag(v)", "sum(v)", "row_number()"])
        bound = self.choose_one(["window_start", "window_end"])
        window = f"PARTITION BY key ORDER BY {bound} {self.choose_one(ROW_FRAMES)}"
        subquery = self._generate_aggregate_subquery(self.choose_one(KEYS))
        return f"SELECT window_end, key, {function} OVER ({window}) FROM {subquery}"

    def _generate_deduplication(self):
        row_number = f"row_number() OVER ({self._generate_partition_clause()} ORDER BY ts, id)"
        comparison = self.choose_one(["= 1", "<= 3", "= 2"])
        queries = [
            f"SELECT ts, id AS v FROM events QUALIFY {row_number} {comparison}",
            f"SELECT ts, id AS v, row_num FROM (SELECT *, {row_number} AS row_num FROM events)"
            f" WHERE row_num {comparison} AND b",
        ]
        return self._wrap_in_outer_query(self.choose_one(queries))

    def _generate_interval_join(self):
        join_type = self.choose_one(["", "", "LEFT", "RIGHT", "FULL", "SEMI", "ANTI"])
        residual = self.choose_one(
            ["", "", " AND a.x < b.x", " AND b.x > 0 AND a.b", " AND a.s || b.s <> 'a'"]
        )
        condition = f"{self._generate_join_keys()}{self.choose_one(INTERVAL_CONDITIONS)}{residual}"
        from_clause = f"FROM events a {join_type} JOIN {self.choose_one(STREAMS)} b ON {condition}"
        if join_type == "FULL":
            return f"SELECT a.id, b.id, a.s {from_clause}"
        # The event time must come from a side that is never padded with NULLs.
        time_side = {"": self.choose_one("ab"), "RIGHT": "b"}.get(join_type, "a")
        value_side = "a" if join_type in ("SEMI", "ANTI") else "b"
        return self._wrap_in_outer_query(f"SELECT {time_side}.ts, a.id, {value_side}.id AS v {from_clause}")

    def _generate_join_on_window_bounds(self):
        subquery = self._generate_aggregate_subquery("k")
        join_type = self.choose_one(["", "LEFT"])
        return (
            f"SELECT window_end, key, count(e.id) FROM {subquery} w {join_type} JOIN others e"
            " ON e.ts >= window_start AND e.ts < window_end AND e.x < v GROUP BY ALL"
        )

    def _generate_asof_join(self):
        table = self.choose_one(STREAMS)
        deduplicated = f"(FROM {table} QUALIFY row_number() OVER (PARTITION BY ts ORDER BY ts, id) = 1)"
        window = self._generate_fixed_size_window()
        aggregated = f"(SELECT window_end AS ts, k, s, b, y, count(*) AS id FROM {window} GROUP BY ALL)"
        right_input, value = self.choose_one(
            [(deduplicated, "b.id"), ("others", "epoch(b.ts)"), (aggregated, "epoch(b.ts)")]
        )
        inequality = self.choose_one(["a.ts >= b.ts", "a.ts > b.ts", "b.ts <= a.ts - INTERVAL 2 SECONDS"])
        join_type = self.choose_one(["", "LEFT"])
        return self._wrap_in_outer_query(
            f"SELECT a.ts, a.id, {value} AS v FROM events a ASOF {join_type} JOIN {right_input} b"
            f" ON {self._generate_join_keys()}{inequality}"
        )

    def _generate_union_of_aggregates(self):
        input_count = self.choose_one([2, 3])
        inputs = [self._generate_aggregate_subquery("k", has_fixed_size=False) for _ in range(input_count)]
        return f"SELECT window_end, key, count(*), max(v) FROM ({' UNION ALL '.join(inputs)}) GROUP BY ALL"

    def _generate_top_n(self):
        limit = self.choose_one([0, 5])
        window = self._generate_window()
        return f"SELECT window_end, id FROM {window} ORDER BY id DESC, 1 LIMIT {limit} OFFSET 2"
