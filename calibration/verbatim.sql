-- A passthrough query, which DuckDB runs unchanged.
SELECT window_end, key, flag, sum(value)
FROM TUMBLE(events, ts, INTERVAL 1 MINUTE)
GROUP BY window_end, ROLLUP (flag, key);
