SELECT window_end, key, avg(value), count(*)
FROM SESSION(events PARTITION BY key, ts, INTERVAL 1 SECOND)
GROUP BY ALL;
