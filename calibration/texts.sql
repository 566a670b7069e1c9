-- String functions, which only DuckDB implements.
CREATE TABLE events (WATERMARK FOR ts AS ts);
SELECT upper(label), length(label) + flag FROM events WHERE label LIKE '%1%';
