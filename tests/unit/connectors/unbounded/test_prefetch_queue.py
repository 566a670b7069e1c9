"""The queue between an unbounded input's producer and its source."""

import itertools
import threading

import pytest
from support.manual_clock import ManualClock

from fedopt.common.clock import SYSTEM_CLOCK
from fedopt.connectors.unbounded.prefetch_queue import PrefetchQueue
from fedopt.errors import InputError


def create_queue(capacity=10, clock=SYSTEM_CLOCK):
    return PrefetchQueue("the input", iter, capacity, clock=clock)


def test_sample_stays_in_the_queue_and_does_not_change():
    queue = create_queue(capacity=1)
    queue.put("a", 1)
    assert queue.peek_sample(bool, is_required=True) == ["a"]
    queue.put("b", 1)
    assert queue.peek_sample(bool, is_required=True) == ["a"]
    assert queue.take().items == ["a", "b"]


def test_optional_sample_is_empty_after_its_timeout():
    clock = ManualClock()
    queue = create_queue(clock=clock)
    clock.advance(1)
    assert queue.peek_sample(bool, is_required=False) == []
    assert queue.is_sample_pending


def test_only_items_that_arrive_during_a_run_have_an_arrival_time():
    clock = ManualClock()
    queue = create_queue(clock=clock)
    queue.put("a", 1)
    assert queue.take().arrival_time is None
    queue.put("b", 1)
    arrival_time = clock.get_monotonic_time()
    clock.advance(5)
    assert queue.take().arrival_time == arrival_time


def test_producer_pauses_at_the_capacity():
    queue = create_queue(capacity=3)
    source = threading.Event()  # Any object that can be weakly referenced.
    queue.attach(source, ((number, 1) for number in itertools.count()))
    first_result = queue.take(timeout=10)
    assert (first_result.items, first_result.was_full) == ([0, 1, 2], True)
    assert queue.take(timeout=10).items == [3, 4, 5]
    queue.close(timeout=10)


def test_error_is_raised_after_the_items_before_it():
    queue = create_queue()
    queue.put("a", 1)
    queue.end(InputError("broken"))
    assert not queue.put("b", 1)
    assert queue.take().items == ["a"]
    with pytest.raises(InputError, match="broken"):
        queue.take()


@pytest.mark.parametrize(("on_any_item", "expected_sizes"), [(True, [1]), (False, [2])])
def test_notification_is_delivered_once(on_any_item, expected_sizes):
    queue = create_queue(capacity=2)
    sizes = []
    queue.request_notification(lambda: sizes.append(queue.size), on_any_item=on_any_item)
    for item in "abc":
        queue.put(item, 1)
    assert sizes == expected_sizes
