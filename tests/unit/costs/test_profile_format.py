"""The file format of cost profiles."""

import json

import pytest

from fedopt.costs.profile import Profile, load_replaceable_profile, resolve_profile
from fedopt.errors import OptionError

DOCUMENT = {
    "version": 1,
    "seconds": {"db.call": 0.5},
    "measured_on": {"python": "3.14"},
    "error": {"median": 0.1, "ninth_decile": 0.2},
    "corrections": {"0123": {"rows": 2, "spe": 3}},
    "overlap": {"pipelined": 0.6, "in_turns": 0.1},
}


def test_profile_is_written_and_read_under_the_keys_of_format_1(tmp_path):
    profile = Profile(**{key: value for key, value in DOCUMENT.items() if key != "version"})
    path = profile.save(tmp_path / "costs.json")
    assert json.loads(path.read_text()) == DOCUMENT
    assert load_replaceable_profile(path) == profile


@pytest.mark.parametrize(
    "invalid_entry",
    [
        {"measured_on": {"python": 3}},
        {"error": {"median": -1}},
        {"corrections": []},
        {"overlap": {"pipelined": 0.5}},
        {"overlap": {"pipelined": 1.5, "in_turns": 0}},
    ],
)
def test_profile_with_an_invalid_value_is_refused(invalid_entry, tmp_path):
    path = tmp_path / "costs.json"
    path.write_text(json.dumps(DOCUMENT | invalid_entry))
    with pytest.raises(OptionError, match="is not a cost profile"):
        resolve_profile(path)
