"""The state machine of a query."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from fedopt.runtime.query_state import QueryState, QueryStateMachine

TERMINAL_STATES = [QueryState.FINISHED, QueryState.STOPPED, QueryState.CANCELLED, QueryState.FAILED]
STATES_UNTIL_FINISHING = [QueryState.STARTING, QueryState.RUNNING, QueryState.FINISHING]


def create_machine(*states):
    machine = QueryStateMachine()
    for state in states:
        machine.transition_to(state)
    return machine


@pytest.mark.parametrize("terminal_state", TERMINAL_STATES)
@pytest.mark.parametrize("target", QueryState)
def test_a_terminal_state_is_final(terminal_state, target):
    machine = create_machine(*STATES_UNTIL_FINISHING, terminal_state)
    with pytest.raises(AssertionError, match=f"from state {terminal_state.name} to {target.name}"):
        machine.transition_to(target)
    assert machine.state is terminal_state


def test_only_the_four_outcomes_are_terminal():
    assert [state for state in QueryState if state.is_terminal] == TERMINAL_STATES


@pytest.mark.parametrize("target", [QueryState.FINISHED, QueryState.STOPPED, QueryState.CANCELLED])
def test_a_running_query_cannot_skip_its_last_commit(target):
    with pytest.raises(AssertionError):
        create_machine(QueryState.STARTING, QueryState.RUNNING, target)


def test_either_the_start_or_the_cancellation_of_a_waiting_query_succeeds():
    cancelled = QueryStateMachine()
    assert cancelled.try_transition(QueryState.WAITING, QueryState.CANCELLED)
    assert not cancelled.try_transition(QueryState.WAITING, QueryState.STARTING)
    assert cancelled.state is QueryState.CANCELLED

    started = create_machine(QueryState.STARTING)
    assert not started.try_transition(QueryState.WAITING, QueryState.CANCELLED)
    assert started.state is QueryState.STARTING


@pytest.mark.parametrize("target", [QueryState.RUNNING, QueryState.FAILED])
def test_waiting_for_the_start_ends_when_the_query_runs_or_fails(target):
    machine = create_machine(QueryState.STARTING)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(machine.wait_until_started)
        with pytest.raises(TimeoutError):
            waiting.result(0.01)
        machine.transition_to(target)
        waiting.result(10)


def test_waiting_for_the_end_times_out_before_the_last_commit():
    machine = create_machine(*STATES_UNTIL_FINISHING)
    assert not machine.wait_until_ended(0)
    machine.transition_to(QueryState.FINISHED)
    assert machine.wait_until_ended(0)
