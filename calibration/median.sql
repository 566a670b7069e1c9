-- A holistic aggregate, whose state holds every input value.
SELECT window_end, key, median(value)
FROM TUMBLE(events, ts, INTERVAL 30 SECONDS)
GROUP BY ALL;
