"""Runs the SQL scripts in `flink/` on an embedded Flink cluster that reads its input from memory."""

import re
import subprocess
import tempfile
from collections.abc import Collection
from pathlib import Path

import duckdb
import pyarrow as pa
from harness import BENCHMARK_DIRECTORY, Measurement, run_with_peak_memory

FLINK_DIRECTORY = BENCHMARK_DIRECTORY / "flink"
JAVA_COMMAND = [
    "java",
    "-Xmx8g",
    "-XX:+UseParallelGC",
    "--add-opens=java.base/java.lang=ALL-UNNAMED",
    "--add-opens=java.base/java.util=ALL-UNNAMED",
]
_FLINK_TYPES = {pa.int32(): "INT", pa.int64(): "BIGINT", pa.float64(): "DOUBLE", pa.string(): "STRING"}


def load_scripts(suite: str) -> dict[str, str]:
    """Return each query of `flink/{suite}.sql` by name, preceded by the file's shared statements."""
    text = (FLINK_DIRECTORY / f"{suite}.sql").read_text()
    preamble, *sections = re.split(r"^-- (\w+)$", text, flags=re.MULTILINE)
    return {name: preamble + query for name, query in zip(sections[::2], sections[1::2], strict=True)}


def measure_queries(
    jar_directory: Path,
    suite: str,
    query_names: Collection[str],
    table: pa.Table,
    *,
    event_time: str,
    delay_seconds: float,
) -> dict[str, Measurement]:
    """Run `query_names` of `suite` on `table`, with a watermark `delay_seconds` behind `event_time`.

    The time is that of the best parallelism. The digest is that of parallelism 1, which keeps the input order
    of rows with equal timestamps.
    """
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        classpath = f"{directory}:{jar_directory}/*"
        _compile_driver(directory, classpath)
        declaration_path = directory / "stored.sql"
        declaration_path.write_text(_write_input_table(table, directory / "rows"))
        for name, script in load_scripts(suite).items():
            (directory / name).write_text(script)
        watermark = f"event_time - INTERVAL '{delay_seconds:.3f}' SECOND"
        script_paths = [directory / name for name in query_names]
        arguments = [declaration_path, event_time, watermark, *script_paths]
        command = [*JAVA_COMMAND, "-cp", classpath, "FlinkBenchmark", *arguments]
        output_lines, peak_megabytes = run_with_peak_memory(command)

    measurements: dict[str, Measurement] = {}
    for line in output_lines:
        name, *fields = line.split()
        if name not in query_names:
            continue
        _parallelism, seconds, *digest = map(float, fields)
        previous = measurements.setdefault(name, Measurement(seconds, peak_megabytes, tuple(digest)))
        measurements[name] = previous._replace(seconds=min(previous.seconds, seconds))
    return measurements


def _compile_driver(directory: Path, classpath: str) -> None:
    """Compile FlinkBenchmark.java into `directory`, and register its sink factory there."""
    source_path = FLINK_DIRECTORY / "FlinkBenchmark.java"
    subprocess.run(["javac", "-proc:none", "-cp", classpath, "-d", directory, source_path], check=True)
    services_directory = directory / "META-INF" / "services"
    services_directory.mkdir(parents=True)
    factory_list_path = services_directory / "org.apache.flink.table.factories.Factory"
    factory_list_path.write_text("FlinkBenchmark$DigestSinkFactory")


def _write_input_table(table: pa.Table, path: Path) -> str:
    """Write `table` to `path`, and return the Flink statement that declares it as `stored`."""
    has_structs = any(pa.types.is_struct(field.type) for field in table.schema)
    file_format = "json" if has_structs else "csv"
    copy_options = "FORMAT json" if has_structs else "FORMAT csv, HEADER false"
    duckdb.from_arrow(table).query("rows", f"COPY rows TO '{path}' ({copy_options})")
    table_options = f"'connector' = 'filesystem', 'path' = '{path}', 'format' = '{file_format}'"
    return f"CREATE TABLE stored ({_format_fields(table.schema)}) WITH ({table_options})"


def _format_fields(fields: pa.Schema | pa.StructType) -> str:
    return ", ".join(f"`{field.name}` {_format_type(field.type)}" for field in fields)


def _format_type(data_type: pa.DataType) -> str:
    if pa.types.is_struct(data_type):
        return f"ROW<{_format_fields(data_type)}>"
    if pa.types.is_timestamp(data_type):
        return "TIMESTAMP(3)"
    return _FLINK_TYPES[data_type]
