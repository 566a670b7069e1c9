-- A semi join of a stream with a table, followed by an aggregate.
SELECT window_end, sum(value)
FROM TUMBLE(events, ts, INTERVAL 1 MINUTE) SEMI JOIN (FROM keys WHERE weight % 2 < 1) USING (key)
GROUP BY ALL;
