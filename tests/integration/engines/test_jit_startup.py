"""In a new process, a small query does not load the SPE's kernels, and a compilation is announced."""

import os
import subprocess
import sys

SQL_TEMPLATE = """CREATE TABLE plugs WITH (connector = 'smart_plugs', seconds = '{seconds}');
SELECT window_end, house_id, avg(value) FROM TUMBLE(plugs, ts, INTERVAL 1 MINUTE) GROUP BY ALL"""
RUN_THEN_LOAD_KERNELS_SCRIPT = """
import sys, fedopt
print(fedopt.optimize(sys.argv[1]).execute().run().output_rows, "numba" in sys.modules, file=sys.stderr)
import fedopt.state.perfect_hash
"""


def test_small_query_skips_numba_and_only_a_cold_kernel_cache_is_announced(tmp_path):
    def capture_stderr():
        command = [sys.executable, "-c", RUN_THEN_LOAD_KERNELS_SCRIPT, SQL_TEMPLATE.format(seconds=1)]
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        return subprocess.run(command, env=environment, capture_output=True, text=True).stderr

    cold_cache_output = capture_stderr()
    warm_cache_output = capture_stderr()
    assert warm_cache_output == "40 False\n"
    announcement = "Compiling kernels, which takes some seconds. Later runs reuse them.\n"
    assert cold_cache_output == warm_cache_output + announcement


def test_explain_reports_the_predicted_duration_and_why_kernels_are_avoided():
    command = [sys.executable, "-m", "fedopt", "explain", "--parts=auto", SQL_TEMPLATE.format(seconds=60)]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "The replay is predicted to take" in output
    assert "too short to be worth loading the SPE's kernels" in output
