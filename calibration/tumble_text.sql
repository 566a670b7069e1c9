-- A string key, and long windows.
SELECT window_end, label, sum(value)
FROM TUMBLE(events, ts, INTERVAL 5 MINUTES)
GROUP BY ALL;
