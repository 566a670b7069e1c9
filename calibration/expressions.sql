-- Arithmetic, and a selective filter.
CREATE TABLE events (WATERMARK FOR ts AS ts);
SELECT value * value + value / 2 - 1 AS curve, number + flag AS bucket
FROM events
WHERE value > 90 AND number >= 0;
