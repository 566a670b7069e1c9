"""Dates that are not ISO 8601 are parsed identically from dicts, JSON and CSV."""

import datetime as dt
import json

import pyarrow as pa
import pytest
from support.sources import open_test_source, read_all, read_columns

import fedopt

JANUARY_13 = dt.date(2024, 1, 13)
FEBRUARY_1 = dt.date(2024, 2, 1)


@pytest.fixture(params=["csv", "jsonl", "list", "inlet"])
def create_input(request, write_file):
    def create_from_values(values):
        records = [{"id": index, "day": value} for index, value in enumerate(values)]
        if request.param == "csv":
            return write_file(
                "id,day\n" + "".join(f'{index},"{value}"\n' for index, value in enumerate(values))
            )
        if request.param == "jsonl":
            return write_file("\n".join(map(json.dumps, records)), "t.jsonl")
        if request.param == "list":
            return records
        with fedopt.Inlet() as inlet:
            inlet.push(records)
        return inlet

    return create_from_values


@pytest.mark.parametrize("declared", [None, {"day": pa.date32()}])
@pytest.mark.parametrize(
    "values", [["13.01.2024", "01.02.2024"], ["1/13/2024", "2/1/2024"], ["Jan 13, 2024", "Feb 1, 2024"]]
)
def test_unambiguous_format_is_inferred(create_input, values, declared):
    assert read_columns(create_input(values), declared)["day"] == [JANUARY_13, FEBRUARY_1]


def test_ambiguous_format_fails_only_a_query_that_reads_the_column(create_input):
    assert read_all(open_test_source(create_input(["01/02/2024"])), ["id"]).num_rows == 1
    with pytest.raises(fedopt.InputError, match="Set date_format"):
        read_columns(create_input(["01/02/2024"]))


@pytest.mark.parametrize(("value", "date_format"), [("01/02/2024", "%d/%m/%Y"), ("20240201", "%Y%m%d")])
def test_date_format_applies(create_input, value, date_format):
    assert read_columns(create_input([value]), date_format=date_format)["day"] == [FEBRUARY_1]


def test_declared_text_stays_text(create_input):
    assert read_columns(create_input(["13.01.2024"]), {"day": pa.string()})["day"] == ["13.01.2024"]


def test_later_dicts_keep_the_format_of_the_first():
    with fedopt.Inlet() as inlet:
        inlet.push({"day": "1/13/2024"})
        source = open_test_source(inlet)
        inlet.push({"day": "2/1/2024"})
    assert read_all(source)["day"].to_pylist() == [JANUARY_13, FEBRUARY_1]
