-- A hopping window of 60 slices.
SELECT window_end, number % 500 AS bucket, sum(value), count(*)
FROM HOP(events, ts, INTERVAL 1 SECOND, INTERVAL 1 MINUTE)
GROUP BY ALL;
