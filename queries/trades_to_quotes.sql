-- Each trade with the latest preceding quote (an as-of join), and the side that probably initiated it.
CREATE TABLE trades (WATERMARK FOR ts AS ts - INTERVAL '1' SECOND) WITH (path = 'queries/data/trades.csv');
CREATE TABLE quotes (WATERMARK FOR ts AS ts - INTERVAL '1' SECOND) WITH (path = 'queries/data/quotes.csv');

SELECT t.ts, t.symbol, price, size, bid, ask,
       CASE sign(price - (bid + ask) / 2) WHEN 1 THEN 'buy' WHEN -1 THEN 'sell' END AS side
FROM trades t
ASOF LEFT JOIN quotes q ON t.symbol = q.symbol AND t.ts > q.ts;
