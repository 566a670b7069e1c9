-- A hopping window of six slices.
SELECT window_end, key, avg(value), max(value)
FROM HOP(events, ts, INTERVAL 10 SECONDS, INTERVAL 1 MINUTE)
GROUP BY ALL;
