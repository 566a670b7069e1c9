-- A window join of two aggregates.
SELECT *
FROM (SELECT window_end, key, sum(value) FROM TUMBLE(events, ts, INTERVAL 5 SECONDS) WHERE flag = 0 GROUP BY ALL)
JOIN (SELECT window_end, key, max(value) FROM TUMBLE(events, ts, INTERVAL 5 SECONDS) WHERE flag = 1 GROUP BY ALL)
USING (window_end, key);
