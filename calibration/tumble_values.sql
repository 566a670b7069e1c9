-- One key and several aggregates.
SELECT window_end, key, avg(value), min(value), max(value), max(flag)
FROM TUMBLE(events, ts, INTERVAL 1 SECOND)
WHERE flag = 1
GROUP BY ALL;
