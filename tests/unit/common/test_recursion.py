"""The recursion limit is raised only while a scope is open."""

import sys
import threading

import pytest

from fedopt.common.recursion import increase_recursion_limit, restore_recursion_limit


@pytest.fixture
def original_limit():
    limit = sys.getrecursionlimit()
    yield limit
    sys.setrecursionlimit(limit)


def test_outermost_scope_restores_the_limit(original_limit):
    with restore_recursion_limit():
        with restore_recursion_limit():
            increase_recursion_limit(original_limit + 100)
            increase_recursion_limit(original_limit + 200)
        assert sys.getrecursionlimit() == original_limit + 200
    assert sys.getrecursionlimit() == original_limit


def test_limit_is_never_lowered(original_limit):
    with restore_recursion_limit():
        increase_recursion_limit(original_limit - 100)
        assert sys.getrecursionlimit() == original_limit


def test_error_restores_the_limit(original_limit):
    def fail_with_raised_limit():
        with restore_recursion_limit():
            increase_recursion_limit(original_limit + 100)
            raise KeyError

    with pytest.raises(KeyError):
        fail_with_raised_limit()
    assert sys.getrecursionlimit() == original_limit


def test_limit_stays_raised_while_another_thread_needs_it(original_limit):
    has_entered = threading.Event()
    may_exit = threading.Event()

    def hold_scope():
        with restore_recursion_limit():
            increase_recursion_limit(original_limit + 200)
            has_entered.set()
            may_exit.wait()

    thread = threading.Thread(target=hold_scope, daemon=True)
    with restore_recursion_limit():
        increase_recursion_limit(original_limit + 100)
        thread.start()
        assert has_entered.wait(timeout=30)
    assert sys.getrecursionlimit() == original_limit + 200
    may_exit.set()
    thread.join()
    assert sys.getrecursionlimit() == original_limit


def test_limit_set_by_the_application_stays(original_limit):
    with restore_recursion_limit():
        increase_recursion_limit(original_limit + 100)
        sys.setrecursionlimit(original_limit + 300)
    assert sys.getrecursionlimit() == original_limit + 300
