-- A tumbling aggregate without keys: one group per window.
SELECT window_end, count(*), sum(value)
FROM TUMBLE(events, ts, INTERVAL 10 SECONDS)
GROUP BY ALL;
