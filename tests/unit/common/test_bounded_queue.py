"""The byte-bounded queue of the exchanges between sites."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from fedopt.common.bounded_queue import BoundedQueue


def test_items_are_taken_in_order_and_counted():
    queue = BoundedQueue(100, len)
    queue.put_all([b"a", b"bc"])
    queue.put_all([b"d"])
    assert queue.take_all() == [b"a", b"bc", b"d"]
    assert queue.take_all() == []
    assert queue.put_count == 3


def test_capacity_is_measured_in_bytes_and_put_never_blocks():
    queue = BoundedQueue(4, len)
    queue.put_all([b"abc"])
    assert not queue.is_full
    queue.put_all([b"d"])
    assert queue.is_full
    queue.put_all([b"beyond the capacity"])
    assert len(queue.take_all()) == 3
    assert not queue.is_full


@pytest.mark.parametrize(
    "unblock", [BoundedQueue.take_all, BoundedQueue.close, lambda queue: queue.set_capacity(10)]
)
def test_producer_waits_while_the_queue_is_full(unblock):
    queue = BoundedQueue(1, len)
    queue.put_all([b"a"])
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(queue.wait_for_capacity)
        with pytest.raises(TimeoutError):
            waiting.result(0.01)
        unblock(queue)
        waiting.result(10)


def test_consumer_waits_for_the_first_item():
    queue = BoundedQueue(1, len)
    with ThreadPoolExecutor(1) as pool:
        taking = pool.submit(queue.take_all, 10)
        queue.put_all([b"a"])
        assert taking.result(10) == [b"a"]
