-- A scan of low-cardinality columns, which Parquet compresses well.
CREATE TABLE events (WATERMARK FOR ts AS ts);
SELECT flag, number, key FROM events;
