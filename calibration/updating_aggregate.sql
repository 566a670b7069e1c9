SELECT key, count(*), sum(value), max(value) FROM events GROUP BY key;
