"""`FOR SYSTEM_TIME AS OF`: event-time temporal joins and processing-time lookup joins."""

import random
from datetime import datetime, timedelta

import pytest
from support.changelogs import sum_changes

import fedopt

START_TIME = datetime(2026, 1, 1)
ORDERS = "CREATE TABLE orders (id INT, cur TEXT, ts TIMESTAMP, WATERMARK FOR ts AS ts);"
RATE_COLUMNS = "cur TEXT, rate INT, ts TIMESTAMP, WATERMARK FOR ts AS ts"
UPSERT_RATES = f"CREATE TABLE rates ({RATE_COLUMNS}, PRIMARY KEY (cur)) WITH (changelog = 'upsert');"
DEDUPLICATION = "row_number() OVER (PARTITION BY cur ORDER BY ts DESC)"
DECLARATIONS = {
    "upsert": UPSERT_RATES + "CREATE VIEW versions AS FROM rates WHERE rate <> 0;",
    "subquery": f"""CREATE TABLE rates ({RATE_COLUMNS}, _deleted BOOLEAN);
        CREATE VIEW versions AS SELECT cur, rate, ts FROM (SELECT *, {DEDUPLICATION} AS n FROM rates)
        WHERE n = 1 AND NOT _deleted AND rate <> 0;""",
    "qualify": f"""CREATE TABLE rates ({RATE_COLUMNS}, _deleted BOOLEAN);
        CREATE VIEW latest AS FROM rates QUALIFY {DEDUPLICATION} <= 1;
        CREATE VIEW versions AS FROM latest WHERE NOT _deleted AND rate <> 0;""",
}


def make_timestamp(second):
    return START_TIME + timedelta(seconds=second)


def generate_inputs(seed):
    generator = random.Random(seed)
    order_seconds = sorted(generator.choices(range(30), k=50))
    rate_seconds = sorted(generator.choices(range(30), k=50))
    orders = [
        {"id": index, "cur": generator.choice(["a", "b", "c", None]), "ts": make_timestamp(second)}
        for index, second in enumerate(order_seconds)
    ]
    rates = [
        {
            "cur": generator.choice("ab"),
            "rate": generator.randrange(5),
            "ts": make_timestamp(second),
            "_deleted": generator.random() < 0.2,
        }
        for second in rate_seconds
    ]
    return orders, rates


def find_rate(order, rates):
    """Return the rate in effect at the time of `order`, or None if there is none or it was deleted."""
    versions = [rate for rate in rates if rate["cur"] == order["cur"] and rate["ts"] <= order["ts"]]
    return versions[-1]["rate"] if versions and not versions[-1]["_deleted"] else None


def plan_query(sql, orders, rates, *, is_live=False, **options):
    inputs = {"orders": orders, "rates": rates}
    if is_live:
        inputs = {name: iter(records) for name, records in inputs.items()}
    return fedopt.optimize(sql, inputs, **options)


@pytest.mark.parametrize(("is_live", "placement"), [(False, "spe"), (True, "spe"), (True, "db")])
@pytest.mark.parametrize("join_type", ["", "LEFT"])
@pytest.mark.parametrize("declaration", DECLARATIONS)
def test_each_row_joins_the_version_at_its_time(declaration, join_type, is_live, placement):
    orders, rates = generate_inputs(seed=len(declaration))
    sql = f"""{ORDERS} {DECLARATIONS[declaration]}
        CREATE VIEW inverted AS SELECT cur, rate, (12 / rate)::INT AS inverse FROM versions;
        SELECT o.id, r.inverse FROM orders o
        {join_type} JOIN inverted FOR SYSTEM_TIME AS OF o.ts AS r ON o.cur = r.cur AND r.rate <> o.id % 5"""
    expected = []
    for order in orders:
        rate = find_rate(order, rates)
        if rate and rate != order["id"] % 5:
            expected.append((order["id"], 12 // rate))
        elif join_type == "LEFT":
            expected.append((order["id"], None))
    result = plan_query(sql, orders, rates, is_live=is_live, placement=placement, batch_rows=4).execute()
    assert not result.gives_changes
    assert sum_changes(result) == sorted(expected, key=repr)


@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize(
    "join",
    [
        "rates FOR SYSTEM_TIME AS OF o.ts AS r ON o.cur = r.cur",
        "rates AS r FOR SYSTEM_TIME AS OF o.ts ON r.cur = o.cur",
        "rates FOR SYSTEM_TIME AS OF ts USING (cur)",
    ],
)
@pytest.mark.parametrize("key", ["", ", PRIMARY KEY (cur) NOT ENFORCED"])
def test_append_only_table_is_versioned_by_its_watermark(is_live, join, key):
    orders = [
        {"id": index, "cur": "a", "ts": make_timestamp(second)} for index, second in enumerate((0, 2, 5))
    ]
    rates = [{"cur": "a", "rate": second, "ts": make_timestamp(second)} for second in (1, 5, 6)]
    sql = f"{ORDERS} CREATE TABLE rates ({RATE_COLUMNS}{key}); SELECT id, rate FROM orders o JOIN {join}"
    assert sum_changes(plan_query(sql, orders, rates, is_live=is_live).execute()) == [(1, 1), (2, 5)]


def test_retraction_with_the_old_time_keeps_the_replaced_version():
    orders = [{"id": second, "cur": "a", "ts": make_timestamp(second)} for second in (2, 4, 7)]
    changes = [(10, 1, 1), (10, 1, -1), (20, 3, 1), (20, 6, -1)]
    rates = [
        {"cur": "a", "rate": rate, "ts": make_timestamp(second), "_diff": weight}
        for rate, second, weight in changes
    ]
    sql = f"""{ORDERS} CREATE TABLE rates ({RATE_COLUMNS});
        SELECT id, rate FROM orders o LEFT JOIN rates FOR SYSTEM_TIME AS OF o.ts USING (cur)"""
    assert sum_changes(plan_query(sql, orders, rates).execute()) == [(2, 10), (4, 20), (7, None)]


def test_result_can_be_windowed_and_grouped_by_rollup():
    orders, rates = generate_inputs(seed=5)
    sql = f"""{ORDERS} {UPSERT_RATES}
        CREATE VIEW priced AS
        SELECT o.ts, o.cur, rate FROM orders o JOIN rates FOR SYSTEM_TIME AS OF o.ts r ON o.cur = r.cur;
        SELECT sum(rate) FROM TUMBLE(priced, ts, INTERVAL 1 HOUR) GROUP BY window_end, ROLLUP (cur)
        HAVING cur IS NULL"""
    expected_total = sum(find_rate(order, rates) or 0 for order in orders)
    assert sum_changes(plan_query(sql, orders, rates, is_live=True).execute()) == [(expected_total,)]


@pytest.mark.parametrize("as_of", ["proctime()", "o.arrival"])
def test_processing_time_looks_up_the_current_rows(as_of):
    orders = [{"id": 1, "cur": "a", "ts": make_timestamp(0)}]
    rates = [{"cur": "a", "rate": second, "ts": make_timestamp(second)} for second in (1, 2)]
    sql = f"""CREATE TABLE orders (arrival AS proctime()); {UPSERT_RATES}
        SELECT id, rate FROM orders o JOIN rates FOR SYSTEM_TIME AS OF {as_of} USING (cur)"""
    plan = fedopt.optimize(sql, {"orders": iter(orders), "rates": rates})
    assert plan.execute().to_arrow_table().to_pylist() == [{"id": 1, "rate": 2}]


@pytest.mark.parametrize("as_of", ["proctime()", "o.ts"])
def test_lookup_checks_the_primary_key(as_of):
    orders = [{"id": 1, "cur": "a", "ts": make_timestamp(0)}]
    rates = [{"cur": "a", "rate": rate} for rate in (1, 2, 3)]
    sql = f"""CREATE TABLE rates (cur TEXT PRIMARY KEY);
        SELECT id, rate FROM orders o JOIN rates FOR SYSTEM_TIME AS OF {as_of} USING (cur)"""
    assert sum_changes(plan_query(sql, orders, rates[:1]).execute()) == [(1, 1)]
    with pytest.raises(fedopt.Error, match=r"rates violates its PRIMARY KEY: 3 rows have cur = a.*WATERMARK"):
        plan_query(sql, orders, rates).execute().run()


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("FROM orders o JOIN rates FOR SYSTEM_TIME AS OF o.ts r ON o.id = r.rate", "has none on cur"),
        ("FROM orders o JOIN rates FOR SYSTEM_TIME AS OF o.tz USING (cur)", "no column o.tz"),
        ("FROM orders o JOIN rates FOR SYSTEM_TIME AS OF proctime() USING (cur)", "rates is live"),
        ("FROM orders o JOIN rates FOR SYSTEM_TIME AS OF date(o.ts) USING (cur)", "takes a time column"),
        ("FROM orders o FULL JOIN rates FOR SYSTEM_TIME AS OF o.ts USING (cur)", "is not supported"),
        ("FROM orders o SEMI JOIN rates FOR SYSTEM_TIME AS OF o.ts USING (cur)", "is not supported"),
        ("FROM orders o, rates FOR SYSTEM_TIME AS OF o.ts r WHERE o.cur = r.cur", "is not supported"),
        ("FROM rates FOR SYSTEM_TIME AS OF ts", "is not supported"),
        (
            "SELECT id FROM orders o JOIN rates FOR SYSTEM_TIME AS OF o.ts USING (cur) GROUP BY CUBE (id)",
            "Write a subquery",
        ),
    ],
)
def test_unsupported_use_is_rejected(query, message):
    with pytest.raises(fedopt.SqlError, match=message):
        plan_query(ORDERS + UPSERT_RATES + query, *generate_inputs(seed=0), is_live=True)


VIEW_JOIN = "SELECT id, rate FROM orders JOIN v FOR SYSTEM_TIME AS OF {} USING (cur)"
TWO_ORDERS = [{"id": second, "cur": "a", "ts": make_timestamp(second)} for second in (1, 7)]
TWO_RATES = [{"cur": "a", "rate": second, "ts": make_timestamp(second)} for second in (0, 5)]


@pytest.mark.parametrize(
    "view",
    [
        "SELECT DISTINCT * FROM rates",
        "FROM rates JOIN (SELECT 'a' AS cur) USING (cur)",
        "SELECT cur, max(rate) AS rate FROM rates GROUP BY cur",
        "SELECT cur, unnest([rate]) AS rate FROM rates",
        f"FROM rates QUALIFY {DEDUPLICATION} = 1",
    ],
)
def test_view_that_hides_versions_is_rejected(view):
    sql = f"{ORDERS}{UPSERT_RATES} CREATE VIEW v AS {view};\n{VIEW_JOIN}"
    with pytest.raises(fedopt.SqlError, match="The versions of v cannot be recovered") as error_info:
        plan_query(sql.format("orders.ts"), TWO_ORDERS, TWO_RATES)
    assert "v FOR SYSTEM_TIME AS OF orders.ts USING" in str(error_info.value)
    lookup_plan = plan_query(sql.format("proctime()"), TWO_ORDERS, TWO_RATES)
    assert sum_changes(lookup_plan.execute()) == [(1, 5), (7, 5)]


@pytest.mark.parametrize(
    "view",
    [
        f"FROM (FROM rates QUALIFY {DEDUPLICATION} = 1) JOIN (SELECT 'a' AS cur) USING (cur)",
        "FROM rates QUALIFY ts = max(ts) OVER (PARTITION BY cur)",
        "FROM rates ORDER BY ts DESC LIMIT 1",
    ],
)
def test_view_of_the_latest_rows_without_versions_is_rejected(view):
    sql = f"{ORDERS} CREATE TABLE rates ({RATE_COLUMNS}); CREATE VIEW v AS {view}; {VIEW_JOIN}"
    with pytest.raises(fedopt.SqlError, match="The versions of v cannot be recovered"):
        plan_query(sql.format("orders.ts"), TWO_ORDERS, TWO_RATES)


@pytest.mark.parametrize(
    ("key", "view"),
    [("cur", "FROM rates ORDER BY ts"), ("cur, ts", f"FROM rates QUALIFY {DEDUPLICATION} = 1")],
)
def test_view_that_keeps_versions_is_joined(key, view):
    rates = UPSERT_RATES.replace("KEY (cur)", f"KEY ({key})")
    sql = f"{ORDERS}{rates} CREATE VIEW v AS {view}; {VIEW_JOIN.format('orders.ts')}"
    assert sum_changes(plan_query(sql, TWO_ORDERS, TWO_RATES).execute()) == [(1, 0), (7, 5)]


def test_expression_after_as_of_is_rejected():
    sql = f"{ORDERS}{UPSERT_RATES} CREATE VIEW v AS FROM rates; {VIEW_JOIN}"
    with pytest.raises(fedopt.SqlError, match="Compute this time in a subquery"):
        plan_query(sql.format("orders.ts - INTERVAL 1 SECOND"), TWO_ORDERS, TWO_RATES)
