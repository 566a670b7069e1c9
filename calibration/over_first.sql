SELECT ts, key, value
FROM events
QUALIFY row_number() OVER (PARTITION BY key ORDER BY ts) = 1;
