"""Generates updating queries without windows. Every relation has the columns `id, k, s, x, y`, so they nest.

A seed identifies a query, so reordering the random draws changes the query of every seed.
"""

from support.query_grammar import RandomSqlGenerator

VIEWS = """
CREATE VIEW a AS SELECT id, k, s, x, y FROM events WHERE id % 3 > 0;
CREATE VIEW b AS SELECT id, k, s, x, y FROM events WHERE id % 3 = 0;
"""
INTEGER_AGGREGATES = [
    "count(*)",
    "count(x)",
    "count(DISTINCT s)",
    "count(DISTINCT y) FILTER (x > 0)",
    "sum(id)",
    "min(id)",
]
RARE_INTEGER_AGGREGATES = [
    "sum(DISTINCT k)",
    "bit_xor(id)",
    "bool_or(x > 1)",
    "len(list(s))",
    "max(k) FILTER (x < 0)",
]
FINITE_AGGREGATES = [
    "sum(x)",
    "max(x)",
    "min(x)",
    "sum(x::DECIMAL(18, 3))",
    "sum(-k)",
    "median(k)",
    "sum(x::FLOAT)",
]
NONFINITE_AGGREGATES = ["sum(y)", "max(y)", "min(y)", "count(y)"]
"""Aggregates of `y`, which includes NaN and infinities."""
SORT_ORDERS = ["x DESC", "y", "s DESC NULLS FIRST", "s, k DESC", "k NULLS FIRST, y DESC", "[k, id % 2]"]
JOIN_KEYS = [
    "l.k = r.k",
    "l.s = r.s",
    "l.k = r.k AND l.s = r.s",
    "l.id // 4 = r.id // 4",
    "l.y = r.y",
    "l.k + 1 = r.k",
]
RESIDUAL_CONDITIONS = ["", "", "", " AND l.x < r.x", " AND l.s || r.s <> 'a'", " AND r.x > 0"]
TOTAL_ORDER = "id, k, s, x, 1 / y"
"""Sort keys under which only equal rows tie. `1 / y` distinguishes 0.0 from -0.0."""


class UpdatingQueryGenerator(RandomSqlGenerator):
    """Generates nested aggregations, joins, rankings, set operations and subqueries over `events`."""

    def generate_query(self):
        relation = self._generate_relation(depth=self.choose_one([1, 2, 2, 3]))
        aggregate = self.choose_one(["var_pop(x)", "count(*)"])
        queries = [
            f"FROM {relation}",
            f"FROM {relation}",
            f"SELECT s, x > 0 FROM {relation}",
            f"SELECT k, avg(x), avg(id), {aggregate} FROM {relation} GROUP BY k",
            f"SELECT [k], {{'s': s}}, to_days(k), list(id ORDER BY id) FROM {relation} GROUP BY ALL",
            f"SELECT count(*), sum(x) FROM {relation} GROUP BY s COLLATE nocase",
        ]
        return VIEWS + self.choose_one(queries)

    def _generate_relation(self, depth):
        """Return a view's name if `depth` is 0, and otherwise a subquery nested `depth` levels deep."""
        if not depth:
            return self.choose_one(["a", "a", "b"])
        # Every production takes two inputs, and the unary ones ignore the second.
        production = self.choose_one(
            [self._generate_aggregate] * 3
            + [self._generate_join] * 3
            + [self._generate_ranking] * 2
            + [self._generate_other_operation] * 3
        )
        left = self._generate_relation(depth - 1)
        right = self._generate_relation(self.choose_one([0, depth - 1]))
        return f"({production(left, right)})"

    def _generate_aggregate(self, relation, _):
        keys = self.choose_subset(["k", "s"], 0, 2)
        k_value = "k" if "k" in keys else "max(k)"
        s_value = "s" if "s" in keys else self.choose_one(["min(s)", "max(s)", "'all'"])
        id_value = self.choose_one(INTEGER_AGGREGATES * 3 + RARE_INTEGER_AGGREGATES)
        x_value = self.choose_one(FINITE_AGGREGATES)
        y_value = self.choose_one(NONFINITE_AGGREGATES)
        columns = f"{id_value}::BIGINT, {k_value}, {s_value}, {x_value}::DOUBLE, {y_value}::DOUBLE + 0"
        grouping = "()"
        if keys:
            grouping = self.choose_one([", ".join(keys)] * 4 + [f"{keys[0]}, ROLLUP ({keys[-1]})"])
        having = self.choose_one(["", "", " HAVING count(*) % 2 = 1"])
        return f"FROM (SELECT {columns} FROM {relation} GROUP BY {grouping}{having}) AS _(id, k, s, x, y)"

    def _generate_join(self, left, right):
        join_type = self.choose_one(["", "", "LEFT", "RIGHT", "FULL", "SEMI", "ANTI"])
        condition = self.choose_one(JOIN_KEYS) + self.choose_one(RESIDUAL_CONDITIONS)
        join_clause = f"{join_type} JOIN {right} r ON {condition}"
        if join_type in ("SEMI", "ANTI"):
            operator = "NOT EXISTS" if join_type == "ANTI" else "EXISTS"
            where_clause = f"WHERE {operator} (FROM {right} r WHERE {condition})"
            return f"SELECT l.* FROM {left} l {self.choose_one([join_clause, where_clause])}"
        queries = [
            *[f"SELECT l.id, r.k, l.s, r.x, l.y FROM {left} l {join_clause}"] * 3,
            f"SELECT r.id, k, s, l.x, r.y FROM {left} l {join_type} JOIN {right} r USING (k, s)",
            f"SELECT l.id, r.k, name AS s, l.x, l.y FROM {left} l {join_type} JOIN names r ON l.k = r.k",
            f"SELECT l.id, r.k, c.s, r.x, c.y FROM {left} l JOIN {right} r ON {condition}"
            " JOIN b c ON c.s = r.s",
        ]
        return self.choose_one(queries)

    def _generate_ranking(self, relation, _):
        partition = self.choose_one(["", "PARTITION BY k", "PARTITION BY s, k"])
        window = f"{partition} ORDER BY {self.choose_one(SORT_ORDERS)}"
        row_number = f"row_number() OVER ({window}, {TOTAL_ORDER})"
        limit = self.choose_one([1, 1, 2, 5])
        comparison = self.choose_one(["=", "<=", "<"])
        limit_order = self.choose_one(SORT_ORDERS)
        offset = self.choose_one([0, 2])
        distinct_order = self.choose_one(SORT_ORDERS)
        queries = [
            f"FROM {relation} QUALIFY {row_number} {comparison} {limit}",
            f"SELECT n AS id, k, s, x, y FROM (SELECT *, {row_number} AS n FROM {relation})"
            f" WHERE n <= {limit}",
            f"FROM {relation} ORDER BY {limit_order}, {TOTAL_ORDER} LIMIT {limit} OFFSET {offset}",
            f"FROM {relation} QUALIFY rank() OVER ({window}) <= {limit}",
            f"SELECT * REPLACE (sum(x) OVER ({window}) AS x) FROM {relation}",
            f"SELECT DISTINCT ON (k) * FROM {relation} ORDER BY {distinct_order}, {TOTAL_ORDER}",
        ]
        return self.choose_one(queries)

    def _generate_other_operation(self, left, right):
        """Return a set operation, DISTINCT, a subquery predicate, a projection or an ASOF join."""
        operation = self.choose_one(
            ["UNION ALL", "UNION ALL", "UNION", "EXCEPT", "INTERSECT ALL", "EXCEPT ALL"]
        )
        key = self.choose_one(["k", "s"])
        negation = self.choose_one(["", "NOT"])
        correlation = self.choose_one(["", "WHERE r.k = l.k"])
        # These columns have few distinct values, so that duplicate rows are common.
        select_clause = "SELECT id % 2 AS id, k, s, (x > 0)::DOUBLE AS x, 0e0 AS y"
        queries = [
            f"{select_clause} FROM {left} {operation} {select_clause} FROM {right}",
            f"SELECT DISTINCT * FROM ({select_clause} FROM {left})",
            f"FROM {left} WHERE {key} {negation} IN (SELECT {key} FROM {right})",
            f"FROM {left} l WHERE k = 1 OR s IN (SELECT s FROM {right})",
            f"FROM {left} l WHERE x >= (SELECT max(x) FROM {right} r {correlation})",
            f"SELECT * REPLACE (unnest(range(k)) AS id) FROM {left} WHERE id % 2 = 0",
            f"SELECT * REPLACE (upper(s) AS s, x * 2 AS x) FROM {left} WHERE k <> 2",
            f"SELECT l.* REPLACE (r.id AS id) FROM {left} l ASOF LEFT JOIN {right} r USING (k, id)",
        ]
        return self.choose_one(queries)
