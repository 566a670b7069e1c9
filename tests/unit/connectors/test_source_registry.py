"""How `open_source` selects a connector from the bound value and the table options."""

import pyarrow as pa
import pytest
from support.sources import open_test_source, read_columns

from fedopt.errors import OptionError

COLUMNS = {"n": [1, 2, 3], "s": ["a", None, "c"]}


def test_table_that_is_only_declared_has_no_source():
    assert open_test_source(None, {"n": pa.int32()}) is None


@pytest.mark.parametrize(
    "options",
    [{"connector": "smart_plugs", "seconds": "1"}, {"connector": "kafka", "topic": "x"}, {"path": "no"}],
)
def test_binding_overrides_the_declared_connector(options):
    assert read_columns(pa.table(COLUMNS), **options) == COLUMNS


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"path": "a.csv", "delimeter": ";"}, "no option delimeter. Did you mean delimiter?"),
        ({"connector": "smart_plug"}, "Did you mean smart_plugs?"),
        ({"connector": "file"}, "needs a path"),
        ({"connector": "smart_plugs", "plugs": "0"}, "plugs of table t must be a whole number from 1"),
    ],
)
def test_error_for_an_invalid_option_states_the_cause(options, message):
    with pytest.raises(OptionError, match=message):
        open_test_source(None, **options)
