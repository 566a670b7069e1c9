SELECT key, avg(value) OVER recent, max(value) OVER recent
FROM events
WINDOW recent AS (PARTITION BY key ORDER BY ts ROWS 9 PRECEDING);
