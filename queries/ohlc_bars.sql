-- One-minute price bars. `first` and `last` follow the order in which the trades were reported.
CREATE TABLE trades (WATERMARK FOR ts AS ts - INTERVAL '1' SECOND) WITH (path = 'queries/data/trades.csv');

SELECT window_start, symbol,
       first(price) AS open, max(price) AS high, min(price) AS low, last(price) AS close,
       sum(size) AS volume, sum(price * size) / sum(size) AS vwap
FROM TUMBLE(trades, ts, INTERVAL 1 MINUTE)
GROUP BY ALL;
