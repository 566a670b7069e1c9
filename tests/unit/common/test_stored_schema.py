"""Stored tags and keys are independent of Python names."""

from dataclasses import dataclass

import pytest

from fedopt.checkpoints.codec import CheckpointDecoder, CheckpointEncoder
from fedopt.common.stored_schema import stored_as


@stored_as("test.Interval", start_time="from", end_time="to")
@dataclass(frozen=True)
class RenamedInterval:
    start_time: int
    end_time: int = 0


def test_encoding_uses_the_declared_tag_and_keys():
    encoder = CheckpointEncoder()
    encoder.encode(RenamedInterval(1, 2))
    assert encoder.objects == [["test.Interval", {"from": 1, "to": 2}]]


def test_missing_key_decodes_to_the_field_default():
    decoder = CheckpointDecoder([["test.Interval", {"from": 1}]], [], None)
    assert decoder.objects == [RenamedInterval(1, 0)]


@pytest.mark.parametrize(
    ("stored_object", "message"),
    [(["RenamedInterval", {}], "unknown type tag"), (["test.Interval", {"start_time": 1}], "unknown key")],
)
def test_python_names_are_not_accepted_as_stored_names(stored_object, message):
    with pytest.raises(ValueError, match=message):
        CheckpointDecoder([stored_object], [], None)


def test_field_without_a_stored_key_fails_at_definition():
    with pytest.raises(TypeError, match="end_time"):
        stored_as("test.Incomplete", start_time="from")(RenamedInterval)


def test_tag_cannot_be_declared_twice():
    with pytest.raises(TypeError, match="already used"):
        stored_as("test.Interval", start_time="from", end_time="to")(RenamedInterval)
