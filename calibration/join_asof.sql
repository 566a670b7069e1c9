SELECT a.ts, a.value, b.value
FROM (FROM events WHERE flag = 0) a
ASOF JOIN (FROM events WHERE flag = 1) b USING (key, ts);
