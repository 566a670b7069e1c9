"""An upsert table, random records for it, and a reference model of its contents."""

import random

UPSERT_TABLE = "CREATE TABLE t (id INT PRIMARY KEY, v INT) WITH (changelog = 'upsert');"


def generate_upserts(seed, row_count=120, key_count=9):
    """Return records for `UPSERT_TABLE`, of which about a quarter are tombstones."""
    generator = random.Random(seed)
    return [
        {
            "id": generator.randrange(key_count),
            "v": generator.choice([None, 1, 2, 3, 4]),
            "_deleted": generator.choice([True, False, False, None]),
        }
        for _ in range(row_count)
    ]


def apply_upserts(records):
    """Return the `(id, v)` pairs that remain after `records`, sorted by `repr`."""
    values = {}
    for record in records:
        values.pop(record["id"], None)
        if not record.get("_deleted"):
            values[record["id"]] = record["v"]
    return sorted(values.items(), key=repr)
