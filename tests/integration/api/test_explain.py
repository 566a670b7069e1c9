"""`explain` and `analyze`: measurements, recommendations for infeasible plans, and the HTML page."""

import itertools
import json
import os
import re
import shutil
import subprocess
import threading
from html.parser import HTMLParser

import pyarrow as pa
import pytest
from support.datasets import generate_plug_readings, make_timestamps
from support.oracle import QUERIES_DIRECTORY

import fedopt

_, W2, _, _, W5 = (path.read_text() for path in sorted(QUERIES_DIRECTORY.glob("w?_*.sql")))
DECLARATION = "CREATE TABLE t (ts TIMESTAMP, k INT, v DOUBLE, WATERMARK FOR ts AS ts);"
SUMS_SQL = DECLARATION + "SELECT window_end, k, sum(v) FROM TUMBLE(t, ts, '1s') GROUP BY ALL"
MEDIANS_SQL = SUMS_SQL.replace("sum", "median")
MARKUP = "</pre><script>document.title='broken'</script><img src=x>"
CHROMIUM_PATH = os.environ.get("FEDOPT_TEST_CHROMIUM") or shutil.which("chromium")


@pytest.mark.parametrize("placement", ["spe", "db"])
def test_analysis_reports_measured_and_predicted_values(placement):
    readings = generate_plug_readings(row_count=20_000)
    plan = fedopt.optimize(W5, {"plugs": readings}, placement=placement)
    analysis = plan.analyze()
    scan, *_, root = analysis.operators
    assert (scan.measured.rows, round(scan.predicted.rows)) == (readings.num_rows, readings.num_rows)
    assert root.measured.rows == plan.execute().run().output_rows
    assert all(operator.measured.seconds > 0 for operator in analysis.operators)
    assert max(operator.measured.state_bytes for operator in analysis.operators) > 1_000
    assert json.loads(analysis.to_json())["operators"][0]["measured"]["rows"] == readings.num_rows
    assert "Measured on 20,000 rows" in str(analysis)


@pytest.mark.parametrize("is_idle", [False, True])
def test_analysis_of_an_unbounded_input_terminates(is_idle):
    has_finished = threading.Event()

    def generate_batches():
        for second in itertools.count():
            yield pa.record_batch({"ts": make_timestamps([second]), "k": [1], "v": [1.0]})
            has_finished.wait(5 if is_idle else 0.01)  # The gap between arrivals is the stimulus.

    stats = fedopt.optimize(SUMS_SQL, {"t": generate_batches()}).analyze(seconds=0.2).stats
    has_finished.set()
    assert stats.output_rows == stats.input_rows > 0


@pytest.mark.parametrize(
    ("sql", "option", "options", "rate"),
    [
        (MEDIANS_SQL, "latency", {"latency": 1e-4}, 2e4),
        (SUMS_SQL, "batch_rows", {"batch_rows": 4}, 1e6),
        (MEDIANS_SQL, "workers", {}, 4e7),
    ],
)
def test_recommended_option_makes_the_plan_feasible(sql, option, options, rate):
    options = {
        "rates": {"t": rate},
        "statistics": {"t": {"rows_per_second": 1e4 if rate > 1e7 else 1}},
        "workers": 1,
        **options,
    }
    plan = fedopt.optimize(sql, **options)
    recommended_value = json.loads(re.search(rf"Raise {option} from \S+ to (\S+),", str(plan))[1])
    assert not plan.cost.feasible
    tuned_plan = fedopt.optimize(sql, **options | {option: recommended_value})
    assert tuned_plan.cost.feasible
    assert "Recommendations" not in str(tuned_plan)


def test_infeasible_manual_placement_gets_a_recommendation():
    max_rate = fedopt.optimize(W2, {"plugs": generate_plug_readings()}, rates={"plugs": 1e12}).max_rate
    plan = fedopt.optimize(
        W2, {"plugs": generate_plug_readings()}, rates={"plugs": 0.9 * max_rate}, placement="db"
    )
    assert "Leave the placement to the optimizer" in str(plan)


def test_chart_shows_the_rate_at_which_the_best_plan_changes():
    options = {"statistics": {"t": {"rows_per_second": 1e5}}, "workers": 32}
    options["costs"] = {"spe.aggregate.row": 5e-9}  # So that the scan is not the bottleneck of both plans.
    page = fedopt.optimize(SUMS_SQL, rates={"t": 1e6}, **options).to_html()
    crossover_rate = float(re.search(r"From ([\d.]+) M rows/s: aggregate_1 in DuckDB", page)[1]) * 1e6
    plans = (
        fedopt.optimize(SUMS_SQL, rates={"t": factor * crossover_rate}, **options) for factor in (0.95, 1.05)
    )
    assert [plan.operators[-1].engine for plan in plans] == ["spe", "db"]


class PageContents(HTMLParser):
    """Collects the tags, link targets and text of an HTML page."""

    def __init__(self, page):
        super().__init__()
        self.tags = []
        self.links = []
        self.text = ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def create_plan_with_markup():
    """Return an infeasible plan with HTML markup in a table name, a column name and a parameter."""
    rows = pa.table({"ts": make_timestamps([1, 2]), MARKUP: ["a", "b"]})
    sql = f"""SELECT window_end, mode("{MARKUP}") FROM TUMBLE("<b>", ts, '1s')
        WHERE "{MARKUP}" <> $text GROUP BY ALL"""
    return fedopt.optimize(sql, {"<b>": rows}, params={"text": MARKUP}, rates={"<b>": 1e12})


def assert_markup_is_escaped(page):
    elements = PageContents(page)
    assert not {"script", "img", "b"} & set(elements.tags)
    assert set(elements.links) <= {"data:,"}
    assert elements.tags.count("svg") == 3
    for text in (MARKUP, "Alternative placements", "falls behind", "SELECT"):
        assert text in elements.text


def test_html_escapes_names_and_parameters():
    plan = create_plan_with_markup()
    for page in (plan.to_html(), plan._repr_html_(), plan.analyze().to_html()):
        assert_markup_is_escaped(page)


def test_batch_query_has_an_html_page():
    assert "DuckDB runs it once" in fedopt.optimize("SELECT 42").analyze().to_html()


@pytest.mark.skipif(not CHROMIUM_PATH, reason="needs Chromium")
def test_labels_fit_their_boxes_in_a_browser(tmp_path):
    """The appended script writes the number of labels that overflow their boxes to the page title."""
    probe_script = """<script>document.title = 'overflowing: ' +
        [...document.querySelectorAll('.diagram g[transform]')]
        .filter(g => g.getBBox().width > g.querySelector('.box').getBBox().width + 1).length</script>"""
    path = tmp_path / "plan.html"
    path.write_text(create_plan_with_markup().to_html() + probe_script, encoding="utf-8")
    disabled_features = ("background-networking", "component-update", "sync", "quic", "gpu")
    flags = [
        "--headless",
        "--no-first-run",
        f"--user-data-dir={tmp_path}",
        *(f"--disable-{feature}" for feature in disabled_features),
    ]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    process = subprocess.run(
        [CHROMIUM_PATH, *flags, "--dump-dom", path.as_uri()],
        capture_output=True,
        timeout=120,
        encoding="utf-8",
    )
    assert "<title>overflowing: 0</title>" in process.stdout
    assert_markup_is_escaped(process.stdout.rpartition("<script>")[0])
