"""Inputs with `changelog = 'upsert'` or a computed `_diff` column."""

from itertools import pairwise

import pyarrow as pa
import pytest
from support.changelogs import sum_changes
from support.upserts import UPSERT_TABLE, apply_upserts, generate_upserts

import fedopt


def materialize_query(sql, records, *, is_live=False, **options):
    inputs = {"t": iter(records) if is_live else records}
    return sum_changes(fedopt.optimize(sql, inputs, **options).execute())


@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize(
    "options", [{"placement": "spe", "batch_rows": 1}, {"placement": "db", "batch_rows": 7}, {"parts": 2}]
)
def test_last_row_of_each_key_remains(is_live, options):
    records = generate_upserts(seed=1)
    expected = apply_upserts(records)
    assert materialize_query(UPSERT_TABLE + "FROM t", records, is_live=is_live, **options) == expected
    large_values = [value for _, value in expected if value and value > 1]
    sql = UPSERT_TABLE + "SELECT count(*), coalesce(sum(v), 0) FROM t WHERE v > 1"
    expected_totals = (len(large_values), sum(large_values))
    assert materialize_query(sql, records, is_live=is_live, **options) == [expected_totals]


def test_changes_sum_to_the_table_after_each_row():
    records = generate_upserts(seed=2, row_count=40, key_count=3)
    result = fedopt.optimize(UPSERT_TABLE + "FROM t", {"t": records}, changes=True, batch_rows=1).execute()
    batches = list(result)
    snapshots = [[], *(apply_upserts(records[:count]) for count in range(1, len(records) + 1))]
    expected = [current for previous, current in pairwise(snapshots) if current != previous]
    assert [sum_changes(batches[: index + 1]) for index in range(len(batches))] == expected


@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize(
    ("key_type", "first_key", "equal_key"),
    [("VARCHAR COLLATE nocase", "a", "A"), ("INT[]", [1, 2], [1, 2]), ("DECIMAL(9, 2)", "1.5", "1.50")],
)
def test_keys_compare_as_in_sql(is_live, key_type, first_key, equal_key):
    sql = f"CREATE TABLE t (id {key_type} PRIMARY KEY, v INT) WITH (changelog = 'upsert'); SELECT v FROM t"
    records = [{"id": first_key, "v": 1}, {"id": equal_key, "v": 2}]
    assert materialize_query(sql, records, is_live=is_live, batch_rows=1) == [(2,)]


def test_first_tombstone_may_arrive_after_planning():
    inlet = fedopt.Inlet()
    inlet.push([{"id": 1, "v": 1}, {"id": 2, "v": 2}])
    plan = fedopt.optimize(UPSERT_TABLE + "FROM t", {"t": inlet})
    inlet.push({"id": 1, "_deleted": True})
    inlet.close()
    assert sum_changes(plan.execute()) == [(2, 2)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", "id,v\n1,1\n2,2\n1,3\n"),
        ("t.csv", "1,1\n2,2\n1,3\n"),
        ("t.csv", "id,v,_deleted\n1,3,false\n2,2,\n3,1,false\n3,,true\n"),
        ("t.csv", "id,v,_diff\n1,1,1\n2,2,1\n3,3,1\n1,1,-1\n3,3,-1\n1,3,1\n"),
        ("t.jsonl", '{"id":1,"v":1}\n{"id":2,"v":2}\n{"id":1,"v":3}\n'),
    ],
)
def test_binding_keeps_the_declared_mode(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    sql = "CREATE TABLE t (id INT PRIMARY KEY, v INT) WITH (connector = 'upsert-kafka'); FROM t"
    assert materialize_query(sql, str(tmp_path / name)) == [(1, 3), (2, 2)]


@pytest.mark.parametrize("is_live", [False, True])
def test_key_and_tombstone_may_be_computed(is_live):
    sql = """
        CREATE TABLE t (
          op TEXT, old_id INT, new_id INT, v INT,
          id AS coalesce(new_id, old_id), _deleted AS op = 'd', PRIMARY KEY (id)
        ) WITH (changelog = 'upsert');
        SELECT * EXCLUDE (old_id, new_id) FROM t"""
    records = [
        {"op": "c", "old_id": None, "new_id": 1, "v": 1},
        {"op": "c", "old_id": None, "new_id": 2, "v": 2},
        {"op": "d", "old_id": 1, "new_id": None, "v": None},
    ]
    assert materialize_query(sql, records, is_live=is_live) == [(2, 2)]


def test_primary_key_alone_removes_no_row():
    records = [{"id": 1, "v": 1}, {"id": 1, "v": 2}]
    assert materialize_query("CREATE TABLE t (id INT PRIMARY KEY); FROM t", records) == [(1, 1), (1, 2)]


def test_state_of_deleted_keys_is_freed():
    def generate_batches():
        for start in range(0, 400_000, 20_000):
            keys = pa.array(range(start, start + 20_000), pa.int32())
            for is_deleted in (False, True):
                yield pa.record_batch({"id": keys, "v": keys, "_deleted": pa.repeat(is_deleted, len(keys))})

    sql = UPSERT_TABLE + "SELECT count(*) FROM t"
    plan = fedopt.optimize(sql, {"t": generate_batches()}, batch_rows=20_000, memory_limit="12MB", parts=1)
    assert sum_changes(plan.execute()) == [(0,)]


def test_upsert_state_is_restored_from_a_checkpoint(tmp_path):
    records = generate_upserts(seed=3)
    batches = []
    for run_records, keep_open in ((records[:60], True), (records[60:], False)):
        plan = fedopt.optimize(UPSERT_TABLE + "FROM t", {"t": iter(run_records)}, batch_rows=8)
        batches += plan.execute(checkpoint=tmp_path, keep_open=keep_open)
    assert sum_changes(batches) == apply_upserts(records)


def test_checkpoint_rejects_a_different_changelog_mode(tmp_path):
    records = [{"id": 1, "v": 1}]
    sql = "CREATE TABLE t (id INT PRIMARY KEY, v INT); SELECT sum(v) FROM t"
    fedopt.optimize(sql, {"t": iter(records)}).execute(checkpoint=tmp_path, keep_open=True).run()
    plan = fedopt.optimize(UPSERT_TABLE + "SELECT sum(v) FROM t", {"t": iter(records)})
    with pytest.raises(fedopt.CheckpointError):
        plan.execute(checkpoint=tmp_path).run()


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("CREATE TABLE t (id INT) WITH (changelog = 'upsert'); FROM t", "needs a key"),
        ("CREATE TABLE t (id INT PRIMARY KEY) WITH (changelog = 'all'); FROM t", "must be 'upsert'"),
        ("CREATE TABLE t (PRIMARY KEY (idd)) WITH (changelog = 'upsert'); FROM t", "Did you mean id"),
        ("CREATE TABLE t (_diff AS v / 2); FROM t", "must be an integer"),
        ("CREATE TABLE o WITH (path = 'o.csv', changelog = 'upsert'); INSERT INTO o FROM t", "needs a key"),
        (
            """CREATE TABLE o (id INT PRIMARY KEY, v INT) PARTITIONED BY (v)
            WITH (path = 'o/', changelog = 'upsert'); INSERT INTO o FROM t""",
            "partitioned only by",
        ),
    ],
)
def test_invalid_declaration_is_rejected(sql, message):
    with pytest.raises(fedopt.Error, match=message):
        fedopt.optimize(sql, {"t": [{"id": 1, "v": 1}]})


@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize("placement", ["spe", "db"])
def test_computed_diff_makes_a_changelog(is_live, placement):
    sql = """
        CREATE TABLE t (
          op TEXT, v INT, doubled AS v * 2,
          _diff AS CASE WHEN op LIKE '+%' THEN 1 WHEN op LIKE '-%' THEN -1 ELSE error('unknown op') END
        );
        FROM t"""
    records = [{"op": "+I", "v": 5}, {"op": "+I", "v": 9}, {"op": "-U", "v": 9}, {"op": "+U", "v": 7}]
    assert materialize_query(sql, records, is_live=is_live, placement=placement) == [(5, 10), (7, 14)]


def test_binding_rejects_an_unknown_value_format():
    sql = "CREATE TABLE t WITH (connector = 'kafka', 'value.format' = 'avro'); FROM t"
    with pytest.raises(fedopt.Error, match=r"value\.format"):
        fedopt.optimize(sql, {"t": [{"id": 1}]})
