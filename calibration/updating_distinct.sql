SELECT flag, count(DISTINCT key) FROM events GROUP BY flag;
