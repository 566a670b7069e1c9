SELECT a.*, b.value
FROM (SELECT * EXCLUDE (label, number, flag) FROM events WHERE flag = 0) a
JOIN (FROM events WHERE flag = 1) b ON a.key = b.key AND b.ts BETWEEN a.ts - INTERVAL 1 SECOND AND a.ts;
