CREATE TABLE events (WATERMARK FOR ts AS ts);
SELECT window_end, sum(value) FROM TUMBLE(events, ts, INTERVAL 1 MINUTE) GROUP BY ALL;
