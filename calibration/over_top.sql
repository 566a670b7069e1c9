SELECT window_end, key, value
FROM TUMBLE(events, ts, INTERVAL 10 SECONDS)
QUALIFY row_number() OVER (PARTITION BY window_end, flag ORDER BY value DESC) <= 3;
