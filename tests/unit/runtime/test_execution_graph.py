"""Changes of the running graph, without an executor."""

from contextlib import closing
from dataclasses import replace

import pyarrow as pa
import pytest

from fedopt.api.options import parse_planner_options
from fedopt.api.planner_factory import create_planner
from fedopt.catalog.catalog import Catalog
from fedopt.catalog.source_opener import SourceOpener
from fedopt.checkpoints.checkpoint import Checkpoint
from fedopt.errors import Error
from fedopt.execution.batch import Batch
from fedopt.runtime.backend import LocalBackend
from fedopt.runtime.execution_config import ExecutionConfig
from fedopt.runtime.execution_graph import ExecutionGraph
from fedopt.runtime.graph_change import GraphChange, QueryOutput
from fedopt.runtime.metrics.stats import Stats
from fedopt.runtime.planning import IncrementalPlanner
from fedopt.runtime.resources import RuntimeResources
from fedopt.runtime.scheduler.task import OutputTask
from fedopt.runtime.scheduler.worker_pool import PoolEvent
from fedopt.scheduling.policies import create_policy

QUERIES = {
    "even": "SELECT v FROM t WHERE v % 2 = 0",
    "odd": "SELECT v FROM t WHERE v % 2 = 1",
    "joined": "SELECT v FROM t JOIN (SELECT name::BIGINT AS v FROM names) USING (v)",
}


class GraphHarness:
    """Applies changes to an `ExecutionGraph` over a stream `t` of six rows, and runs it."""

    def __init__(self):
        inputs = {"t": iter({"v": value} for value in range(6)), "names": pa.table({"name": ["no number"]})}
        options = parse_planner_options(placement="spe", workers=1)
        catalog = Catalog(inputs, is_shared=True)
        config = ExecutionConfig(options.batch_config)
        self._planner = IncrementalPlanner(
            create_planner(options, catalog), SourceOpener(catalog), config, False
        )
        self.resources = RuntimeResources(config, create_policy("fcfs"), has_checkpoints=False)
        self.graph = ExecutionGraph(self.resources, LocalBackend(self.resources))

    @property
    def fragment_names(self):
        return {running.fragment.name for running in self.graph.list_fragments()}

    def plan_change(self, *names):
        """Return the change that adds the queries `names`, reusing the running fragments."""
        queries = {name: self._planner.planner.bind(QUERIES[name]).query for name in names}
        running = [running.fragment for running in self.graph.list_fragments()]
        dataflow = self.graph.reuse_fragments(self._planner.plan_dataflow(queries, running, {}), running)
        outputs = [
            QueryOutput(OutputTask(name), query, dataflow.job_graph.output_edges[name], Stats())
            for name, query in queries.items()
        ]
        return GraphChange(dataflow=dataflow, added_outputs=outputs)

    def add_queries(self, *names):
        change = self.plan_change(*names)
        self.graph.apply_change(change)
        return change.added_outputs

    def run(self):
        """Run until quiescence, and return the values of each query."""
        self.graph.resume_sources()
        values = {}
        while (event := self.resources.worker_pool.wait_for_event()) is not PoolEvent.QUIESCENT:
            if isinstance(event.entry.message, Batch):
                (column,) = event.task.inputs[0].column_mapping.values()
                values.setdefault(event.task.query_name, []).extend(
                    event.entry.message.get_array(column).to_pylist()
                )
        return values


@pytest.fixture
def harness():
    harness = GraphHarness()
    with closing(harness.graph):
        yield harness


def test_a_later_change_deploys_only_the_fragments_that_are_not_running(harness):
    (even,) = harness.add_queries("even")
    change = harness.plan_change("odd")
    applied = harness.graph.apply_change(change)
    (odd,) = change.added_outputs

    deployed_names = {running.fragment.name for running in applied.deployed_fragments}
    assert deployed_names == odd.stats.operators.keys() - even.stats.operators.keys()
    assert odd.stats.inputs["t"] is even.stats.inputs["t"]
    assert harness.run() == {"even": [0, 2, 4], "odd": [1, 3, 5]}


def test_removing_an_output_keeps_the_shared_fragments(harness):
    even, odd = harness.add_queries("even", "odd")
    assert harness.fragment_names > odd.stats.operators.keys()
    version = harness.graph.version
    harness.graph.apply_change(GraphChange(removed_outputs=[even]))

    assert harness.fragment_names == odd.stats.operators.keys()
    assert harness.graph.version > version
    assert harness.run() == {"odd": [1, 3, 5]}


def test_removing_the_last_output_releases_everything(harness):
    harness.graph.apply_change(GraphChange(removed_outputs=harness.add_queries("even", "odd")))
    assert harness.graph.close_removed()

    task_queue = harness.resources.task_queue
    assert (harness.fragment_names, harness.graph.estimates) == (set(), {})
    assert (task_queue.sources, task_queue.operators, list(harness.resources.sources)) == ([], [], [])


def test_a_table_that_fails_to_load_leaves_the_graph_unchanged(harness):
    harness.add_queries("even")
    names = harness.fragment_names
    with pytest.raises(Error, match="no number"):
        harness.add_queries("joined")

    assert harness.fragment_names == names
    assert harness.run() == {"even": [0, 2, 4]}


def test_operators_that_were_connected_before_an_error_are_removed(harness):
    class FailingState(dict):
        def get(self, name, default=None):
            if name == last_name:
                raise OSError("The state is unreadable.")
            return default

    change = harness.plan_change("even", "odd")
    last_name = change.dataflow.job_graph.fragments[-1].name
    with pytest.raises(OSError, match="unreadable"):
        harness.graph.apply_change(replace(change, initial_state=Checkpoint([], {}, {}, FailingState())))

    task_queue = harness.resources.task_queue
    assert (harness.fragment_names, task_queue.sources, task_queue.operators) == (set(), [], [])
