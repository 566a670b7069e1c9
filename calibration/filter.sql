-- A filter with selectivity 0.5 that outputs most columns.
CREATE TABLE events (WATERMARK FOR ts AS ts);
SELECT * EXCLUDE (label, number) FROM events WHERE flag = 1;
