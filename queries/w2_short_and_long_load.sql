-- Every ten seconds, compares each plug's load over five minutes and over one.
CREATE VIEW loads AS FROM plugs WHERE property = 1;

SELECT *
FROM (SELECT window_end, house_id, household_id, plug_id, avg(value) AS mean_5m, max(value) AS peak_5m
      FROM HOP(loads, ts, INTERVAL '10 seconds', INTERVAL '5 minutes')
      GROUP BY ALL)
JOIN (SELECT window_end, house_id, household_id, plug_id, avg(value) AS mean_1m, max(value) AS peak_1m
      FROM HOP(loads, ts, INTERVAL '10 seconds', INTERVAL '1 minute')
      GROUP BY ALL)
USING (window_end, house_id, household_id, plug_id);
