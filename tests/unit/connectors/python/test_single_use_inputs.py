"""The state that the openings of a single-use input share, and when it is released."""

import weakref
from dataclasses import dataclass

import pytest

from fedopt import InputError
from fedopt.connectors.python.single_use import SingleUseInput


@dataclass
class UnhashableInput:
    """All instances are equal."""


@pytest.mark.parametrize("create_input", [UnhashableInput, lambda: iter([])], ids=["weak", "built-in"])
def test_state_is_shared_until_it_is_claimed(create_input):
    first_input, second_input = create_input(), create_input()
    state = SingleUseInput("the input", first_input, list).peek()
    assert SingleUseInput("the input", second_input, list).claim() is not state
    assert SingleUseInput("the input", first_input, list).claim() is state
    with pytest.raises(InputError, match="an earlier run consumed it"):
        SingleUseInput("the input", first_input, list).peek()


def test_restartable_input_gets_new_state():
    input_object = UnhashableInput()
    state = SingleUseInput("the input", input_object, list).claim(is_restartable=True)
    assert SingleUseInput("the input", input_object, list).peek() is not state


def test_state_is_released_with_its_input():
    input_object = UnhashableInput()
    state_reference = weakref.ref(SingleUseInput("the input", input_object, set).peek())
    assert state_reference() is not None
    del input_object
    assert state_reference() is None


@pytest.mark.parametrize("is_claimed", [False, True])
def test_unreferenced_built_in_iterator_is_released_at_the_next_opening(is_claimed):
    generator = (number for number in range(3))
    reference = weakref.ref(generator)
    handle = SingleUseInput("the input", map(str, generator), list)
    if is_claimed:
        handle.claim()
    del generator, handle
    SingleUseInput("another input", iter([]), list)
    assert reference() is None


def test_consumed_built_in_iterator_is_remembered_after_many_others():
    iterator = iter([])
    SingleUseInput("the input", iterator, list).claim()
    for _ in range(200):
        SingleUseInput("another input", iter([]), list).claim()
    with pytest.raises(InputError, match="an earlier run consumed it"):
        SingleUseInput("the input", iterator, list).peek()
