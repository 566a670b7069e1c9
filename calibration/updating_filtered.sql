-- Several operators in each mini-batch, with a computed event time.
CREATE TABLE events (moment AS coalesce(ts, ts), WATERMARK FOR moment AS moment);
SELECT key, moment::DATE AS day, count(*) FILTER (value < 50), min(value)
FROM events
WHERE flag = 1
GROUP BY ALL;
