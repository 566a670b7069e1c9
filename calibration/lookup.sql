-- A lookup join of a stream with a table.
CREATE TABLE events (WATERMARK FOR ts AS ts);
SELECT * FROM (SELECT ts, key, value FROM events) JOIN keys USING (key);
