SELECT key, value FROM events QUALIFY row_number() OVER (PARTITION BY key ORDER BY ts DESC) = 1;
