"""Collects the queries of sqllogictest files, each with a snapshot of the tables that it reads."""

import itertools
import random
import re
import threading

from comparison import open_connection, quote_identifier, serialize_table
from worker import Worker

MAX_TABLE_ROWS = 100
MAX_QUERIES_PER_FILE = 12
FILE_TIMEOUT_SECONDS = 4
EXCLUDED_PATH = re.compile(r"fuzz|crash|security")
EXTERNAL_ACCESS = re.compile(
    r"^\s*(install|force|load|attach|detach|copy|export|import|use|call|checkpoint|set|reset|pragma)\b"
    r"|;\s*(install|force|load|attach|copy|export|import|call|set|pragma)\b"
    r"|://|_DIR|\bread_\w+\s*\(|\bglob\s*\(|\bsecret\b|'[^']*\.(csv|parquet|json|db|gz|tsv)\b",
    re.IGNORECASE,
)
NONDETERMINISTIC = re.compile(
    r"\b(random|uuid\w*|gen_random_uuid|now|today|current_\w+|get_current\w+|localtime\w*"
    r"|nextval|currval|setseed"
    r"|sample|tablesample|rowid|stats|vector_type|reservoir_quantile|approx_quantile|approx_top_k|sleep_ms"
    r"|duckdb_\w+|pragma_\w+|information_schema|pg_\w+|sqlite_\w+|getvariable|transaction_timestamp)\b",
    re.IGNORECASE,
)
LARGE_GENERATOR = re.compile(
    r"\b(range|generate_series|repeat)\s*\([^)]*(\d{6}|\d_\d{3}_\d|\d{3}_\d{3})", re.IGNORECASE
)
DATA_MODIFICATION = re.compile(
    r"\b(insert\s+into|delete\s+from|update\s+\w+\s+set|merge\s+into)\b", re.IGNORECASE
)
QUERY_START = re.compile(r"[\s(]*(select|with|from|pivot|unpivot|values)\b", re.IGNORECASE)
SIGNED_TYPES = ["tinyint", "smallint", "integer", "bigint", "hugeint"]
UNSIGNED_TYPES = ["utinyint", "usmallint", "uinteger", "ubigint", "uhugeint"]
NUMERIC_TYPES = [*SIGNED_TYPES, *UNSIGNED_TYPES, "float", "double"]
TYPE_GROUPS = {
    "<signed>": SIGNED_TYPES,
    "<unsigned>": UNSIGNED_TYPES,
    "<integral>": SIGNED_TYPES + UNSIGNED_TYPES,
    "<numeric>": NUMERIC_TYPES,
    "<alltypes>": [*NUMERIC_TYPES, "bool", "interval", "varchar"],
}


def parse_records(lines, generator):
    """Yield (record_type, line_number, sql). A loop is expanded for at most 2 values from `generator`."""
    index = 0
    while index < len(lines):
        line_number, line = lines[index]
        words = line.split()
        index += 1
        if not words:
            continue
        if words[0] in ("loop", "foreach", "concurrentloop", "concurrentforeach"):
            start_index = index
            depth = 1
            while index < len(lines) and depth:
                if re.match(r"(concurrent)?(loop|foreach) ", lines[index][1]):
                    depth += 1
                elif lines[index][1].startswith("endloop"):
                    depth -= 1
                index += 1
            if words[0].endswith("loop"):
                values = [str(int(words[2]) + n) for n in range(2)] if words[2].isdigit() else []
            else:
                values = [value for word in words[2:] for value in TYPE_GROUPS.get(word, [word])]
                values = generator.sample(values, min(2, len(values)))
            for value in values:
                body = substitute_variables(lines[start_index : index - 1], words[1], value)
                yield from parse_records(body, generator)
        elif words[0] in ("statement", "query"):
            block = []
            while index < len(lines) and lines[index][1].strip():
                block.append(lines[index][1])
                index += 1
            sql = "\n".join(itertools.takewhile(lambda text: text.strip() != "----", block))
            if words[0] == "query" or words[1:2] == ["ok"]:
                yield words[0], line_number, sql
        elif words[:2] == ["mode", "skip"]:
            while index < len(lines) and not lines[index][1].startswith("mode unskip"):
                index += 1


def substitute_variables(lines, names, values):
    """Replace the loop variables in `lines`. `names` and `values` are comma-separated."""
    for name, value in zip(names.split(","), values.split(",") if "," in names else [values], strict=False):
        variable = "{" + name + "}"
        lines = [(n, line.replace("$" + variable, value).replace(variable, value)) for n, line in lines]
    return lines


def export_table(connection, name):
    """Return relation `name` as Arrow IPC bytes, or None if it is too large or cannot be read."""
    try:
        table = connection.sql(f"FROM {quote_identifier(name)} LIMIT {MAX_TABLE_ROWS + 1}").to_arrow_table()
        return serialize_table(table) if table.num_rows <= MAX_TABLE_ROWS and table.nbytes < 200_000 else None
    except Exception:
        return None


def collect_cases(path):
    """Execute the statements of file `path` and return its queries with snapshots of their tables."""
    generator = random.Random(path.name)
    lines = list(enumerate(path.read_text(errors="replace").splitlines(), 1))
    records = list(parse_records(lines, generator))
    if not any(re.search(r"\bcreate\b[^;]*\b(table|view)\b", sql, re.IGNORECASE) for _, _, sql in records):
        return []
    connection = open_connection()
    timer = threading.Timer(FILE_TIMEOUT_SECONDS, connection.interrupt)
    timer.start()
    cases = []
    names = set()
    snapshots = {}
    macros = {}
    for _, line_number, sql in records:
        if not timer.is_alive():
            break
        if EXTERNAL_ACCESS.search(sql) or LARGE_GENERATOR.search(sql):
            continue
        if not QUERY_START.match(sql):
            if re.match(r"\s*(explain|describe|show|summarize)", sql, re.IGNORECASE):
                continue
            try:
                connection.execute(sql)
            except Exception:
                continue
            snapshots = {}
            pattern = r'\b(?:table|view)\s+(?:if not exists\s+)?"?(\w+)'
            names.update(name.lower() for name in re.findall(pattern, sql, re.IGNORECASE))
            if match := re.match(r"\s*create (?:or replace )?(?:macro|function) (\w+)", sql, re.IGNORECASE):
                macros[match[1].lower()] = sql.strip().rstrip(";") + ";\n"
            continue
        sql = sql.strip().rstrip(";").strip()
        if (
            NONDETERMINISTIC.search(sql)
            or DATA_MODIFICATION.search(sql)
            or re.search(r";\s*\w", re.sub(r"'[^']*'", "", sql))
        ):
            continue
        words = set(re.findall(r"\w+", sql.lower()))
        prefix = "".join(text for name, text in macros.items() if name in words)
        used_names = sorted(names & (words | set(re.findall(r"\w+", prefix.lower()))))
        for name in used_names:
            if name not in snapshots:
                snapshots[name] = export_table(connection, name)
        tables = {name: snapshots[name] for name in used_names if snapshots[name]}
        if tables and not NONDETERMINISTIC.search(prefix):
            cases.append({"source": f"{path}:{line_number}", "sql": prefix + sql, "tables": tables})
    timer.cancel()
    connection.close()
    cases = list({case["sql"]: case for case in cases}.values())
    generator.shuffle(cases)
    return cases[:MAX_QUERIES_PER_FILE]


def sample_cases(directories):
    """Return all cases in round-robin order over files, so that every prefix is an even sample."""
    paths = sorted(path for directory in directories for path in directory.rglob("*.test"))
    paths = [path for path in paths if not EXCLUDED_PATH.search(str(path))]
    random.Random(0).shuffle(paths)
    worker = Worker()
    results = [worker.call_function(collect_cases, (path,), 5 * FILE_TIMEOUT_SECONDS) for path in paths]
    worker.stop_process()
    case_lists = [result for result in results if isinstance(result, list)]
    failure_count = len(paths) - len(case_lists)
    print(f"files={len(paths)} with_queries={sum(map(bool, case_lists))} failed={failure_count}", flush=True)
    interleaved = itertools.chain.from_iterable(itertools.zip_longest(*case_lists))
    return [case for case in interleaved if case]
