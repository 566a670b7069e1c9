-- Window assignment without aggregation: each row is emitted once per window.
SELECT window_end, key, value FROM HOP(events, ts, INTERVAL 1 SECOND, INTERVAL 3 SECONDS);
