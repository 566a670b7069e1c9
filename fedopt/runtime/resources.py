"""The services that the execution graph of one run shares with its backend."""

from pathlib import Path

from fedopt.common.duckdb_connection import DatabasePool
from fedopt.engines.base import OperatorContext
from fedopt.engines.registry import create_operator
from fedopt.execution.operator import Operator
from fedopt.runtime.bad_rows.handler import BadRowHandler
from fedopt.runtime.execution_config import ExecutionConfig
from fedopt.runtime.graph_change import RunningFragment
from fedopt.runtime.memory_tracker import MemoryTracker
from fedopt.runtime.scheduler.task_queue import TaskQueue
from fedopt.runtime.scheduler.worker_pool import WorkerPool
from fedopt.runtime.source_tasks import SourceTaskManager
from fedopt.runtime.sources.source_manager import SourceManager
from fedopt.runtime.table_loader import TableCache
from fedopt.runtime.task_monitor import TaskMonitor
from fedopt.scheduling.policies import SchedulingPolicy


class RuntimeResources:
    """Creates the threads, readers, tables and DuckDB instances of a run. The execution graph closes them."""

    def __init__(
        self,
        config: ExecutionConfig,
        policy: SchedulingPolicy,
        *,
        has_checkpoints: bool,
        checkpoint_directory: Path | None = None,
    ) -> None:
        batch_config = config.batch_config
        self.config = config
        self.databases = DatabasePool()
        self.tables = TableCache()
        self.sources = SourceManager(
            has_checkpoints=has_checkpoints, checkpoint_directory=checkpoint_directory
        )
        self.bad_rows = BadRowHandler(self.sources, self.tables, self.databases)
        self.memory_tracker = MemoryTracker(batch_config.memory_limit, is_profiling=config.is_profiling)
        self.task_queue = TaskQueue(policy, batch_config)
        self.task_monitor = TaskMonitor(self.memory_tracker, config.clock)
        thread_count = 1 if config.is_profiling else batch_config.thread_count
        self.worker_pool = WorkerPool(
            self.task_queue, self.task_monitor.observe_step, thread_count, config.clock
        )
        self.source_tasks = SourceTaskManager(self.sources, self.task_queue, self.worker_pool, config)

    def create_operator(self, running: RunningFragment, tables: TableCache) -> Operator:
        """Return a new operator for the fragment `running`, which looks rows up in `tables`. Thread-safe."""
        batch_config = running.dataflow.config.batch_config
        context = OperatorContext(tables, batch_config, self.databases, route_counts=running.stats.routes)
        return create_operator(running.fragment, context)
