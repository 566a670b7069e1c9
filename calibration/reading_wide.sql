CREATE TABLE events (WATERMARK FOR ts AS ts);
FROM events;
