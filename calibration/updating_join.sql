-- An incremental join of two streams without a time bound.
SELECT ts, value, weight FROM events JOIN keys USING (key);
