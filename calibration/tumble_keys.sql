-- Several keys and one aggregate.
SELECT window_end, key, flag, number % 10, count(*)
FROM TUMBLE(events, ts, INTERVAL 20 SECONDS)
GROUP BY ALL;
