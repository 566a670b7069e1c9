-- A window join of raw rows with one aggregate row per window.
WITH recent AS (FROM HOP(events, ts, INTERVAL 10 SECONDS, INTERVAL 50 SECONDS))
SELECT window_end, count(*)
FROM recent JOIN (SELECT window_end, avg(value) AS mean FROM recent GROUP BY ALL) USING (window_end)
WHERE value > mean
GROUP BY ALL;
