SELECT ts, key, lag(value) OVER (PARTITION BY key ORDER BY ts)
FROM events;
