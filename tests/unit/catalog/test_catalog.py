"""The catalog's names, shared declarations and rollback, and the sources that it opens for a run."""

import pyarrow as pa
import pytest

from fedopt.catalog.catalog import Catalog
from fedopt.catalog.source_opener import SourceOpener
from fedopt.errors import InputError, OptionError
from fedopt.plan.expressions import Column
from fedopt.plan.nodes import Scan
from fedopt.plan.table_descriptor import TableDescriptor
from fedopt.plan.types import BIGINT, DOUBLE

ROWS = pa.table({"k": [1, 2], "v": [10, 20]})


def create_descriptor(name, options=None, **column_types):
    return TableDescriptor(name, pa.schema(column_types.items()), options or {}, "UTC")


def create_scan(name, *, is_stream=False, **column_types):
    fields = {Column(field, sql_type): field for field, sql_type in column_types.items()}
    return Scan((), name, fields, None, {}, is_stream)


@pytest.fixture
def catalog():
    """A shared catalog in which a query reads the column `k` of `Events`."""
    catalog = Catalog({"Events": ROWS, "others": ROWS}, is_shared=True)
    catalog.open(create_descriptor("Events"))
    catalog.register_scans([create_scan("Events", k=BIGINT)])
    return catalog


def test_names_that_differ_in_case_share_one_source(catalog):
    source = catalog.get_source("events")
    catalog.open(create_descriptor("EVENTS"))
    assert catalog.sources == {"Events": source}


def test_later_query_may_retype_a_column_that_no_query_reads(catalog):
    assert catalog.open(create_descriptor("events", v=pa.float64())).types == {"k": BIGINT, "v": DOUBLE}


def test_column_that_a_query_reads_keeps_its_type(catalog):
    with pytest.raises(OptionError, match="no column k of this type"):
        catalog.open(create_descriptor("events", k=pa.float64()))


def test_frozen_schema_keeps_all_its_types(catalog):
    catalog.freeze_schemas()
    with pytest.raises(OptionError, match="no column v of this type"):
        catalog.open(create_descriptor("events", v=pa.float64()))


def test_later_query_cannot_change_the_options(catalog):
    with pytest.raises(OptionError, match="other options"):
        catalog.open(create_descriptor("events", {"idle_timeout": "1s"}))


def test_error_rolls_back_entries_and_kept_open_inputs(catalog):
    sources = catalog.sources

    def add_failing_query():
        with catalog.rollback_on_error():
            catalog.open(create_descriptor("others"))
            catalog.open(create_descriptor("events", v=pa.float64()))
            catalog.keep_open(["events"])
            assert catalog.has_unbounded_input
            raise OptionError("refused")

    with pytest.raises(OptionError, match="refused"):
        add_failing_query()
    assert catalog.sources == sources
    assert not catalog.has_unbounded_input


def test_only_streams_are_kept_open_if_there_are_any(catalog):
    catalog.open(create_descriptor("others"))
    table_scan = create_scan("others", k=BIGINT)
    assert catalog.find_inputs_to_keep_open([create_scan("events", is_stream=True), table_scan]) == {"Events"}
    assert catalog.find_inputs_to_keep_open([create_scan("events"), table_scan]) == {"Events", "others"}


def test_planned_source_is_reused_unless_it_is_reopened(catalog):
    opener = SourceOpener(catalog)
    scans = [create_scan("EVENTS", k=BIGINT)]
    assert opener.open_sources(scans) == {"EVENTS": catalog.get_source("events")}
    assert opener.open_sources(scans, reopen=True)["EVENTS"] is not catalog.get_source("events")


def test_stored_plan_gets_a_source_with_the_stored_types(catalog):
    sources = SourceOpener(catalog).open_sources([create_scan("events", k=DOUBLE)])
    assert sources["events"].schema.field("k").type == pa.float64()


def test_replacement_is_opened_once(catalog):
    opener = SourceOpener(catalog, {"EVENTS": pa.table({"k": [7]})})
    scans = [create_scan("events", k=BIGINT)]
    source = opener.open_sources(scans)["events"]
    assert source.sample(["k"]).table["k"].to_pylist() == [7]
    assert opener.open_sources(scans)["events"] is source


def test_replacement_for_no_input_is_refused(catalog):
    with pytest.raises(OptionError, match=r"no input event\. Did you mean Events"):
        SourceOpener(catalog, {"event": ROWS})


def test_declared_table_without_data_can_be_planned_but_not_opened():
    catalog = Catalog({})
    assert catalog.open(create_descriptor("t", k=pa.int64())).types == {"k": BIGINT}
    with pytest.raises(InputError, match="t has no data"):
        SourceOpener(catalog).open_sources([create_scan("t", k=BIGINT)])
