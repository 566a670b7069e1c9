-- The call overhead of a trivial row-at-a-time Python function.
CREATE TABLE events (WATERMARK FOR ts AS ts);
SELECT halved(value) FROM events;
