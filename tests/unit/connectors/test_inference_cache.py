"""The results of schema inference belong to an `InferenceCache`, and not to the process."""

import functools

import pyarrow as pa
import pytest

import fedopt
from fedopt.connectors.formats.text.source import TextFileSource
from fedopt.connectors.inference_cache import InferenceCache
from fedopt.connectors.registry import open_source


@pytest.fixture
def inferred_labels(monkeypatch):
    """The label of each source that has inferred its schema."""
    labels = []
    infer_schema = TextFileSource._infer_schema

    def record_inference(source, *arguments):
        labels.append(source.label)
        return infer_schema(source, *arguments)

    monkeypatch.setattr(TextFileSource, "_infer_schema", record_inference)
    return labels


def open_file(path, cache):
    return open_source("t", path, pa.schema([]), {}, inference_cache=cache)


def test_only_sources_that_share_a_cache_share_inference(tmp_path, inferred_labels):
    path = tmp_path / "t.csv"
    path.write_text("n\n1\n")
    cache = InferenceCache()
    assert open_file(path, cache).schema == open_file(path, cache).schema
    assert len(inferred_labels) == 1
    open_file(path, InferenceCache())
    assert len(inferred_labels) == 2


def test_changed_file_is_inferred_again(tmp_path):
    path = tmp_path / "t.csv"
    cache = InferenceCache()
    for value, expected_type in (("1", pa.int64()), ("1.5", pa.float64())):
        path.write_text(f"n\n{value}\n")
        assert open_file(path, cache).schema.types == [expected_type]


def test_planning_and_running_a_query_twice_infers_once(tmp_path, inferred_labels):
    path = tmp_path / "t.csv"
    path.write_text("n\n1\n")
    plan = fedopt.optimize("SELECT n FROM t", {"t": path})
    for _ in range(2):
        assert pa.table(plan.execute()).to_pydict() == {"n": [1]}
    assert len(inferred_labels) == 1


def test_least_recently_used_result_is_evicted(monkeypatch):
    monkeypatch.setattr("fedopt.connectors.inference_cache._MAX_ENTRY_COUNT", 2)
    cache = InferenceCache()
    computed_keys = []
    for key in "abacab":
        cache.get_or_compute(key, functools.partial(computed_keys.append, key))
    assert computed_keys == ["a", "b", "c", "b"]
