CREATE TEMPORARY VIEW loads AS
SELECT event_time, house_id, household_id, plug_id, `value` AS watts FROM input WHERE property = 1;

-- W1
SELECT window_end, house_id, household_id, plug_id, avg(watts), count(*)
FROM TUMBLE(TABLE loads, DESCRIPTOR(event_time), INTERVAL '1' MINUTE)
GROUP BY house_id, household_id, plug_id, window_start, window_end;

-- W2
SELECT window_end, house_id, household_id, plug_id, mean_5m, peak_5m, mean_1m, peak_1m
FROM (SELECT window_end, house_id, household_id, plug_id, avg(watts) AS mean_5m, max(watts) AS peak_5m
      FROM HOP(TABLE loads, DESCRIPTOR(event_time), INTERVAL '10' SECOND, INTERVAL '5' MINUTE)
      GROUP BY house_id, household_id, plug_id, window_start, window_end)
JOIN (SELECT window_end, house_id, household_id, plug_id, avg(watts) AS mean_1m, max(watts) AS peak_1m
      FROM HOP(TABLE loads, DESCRIPTOR(event_time), INTERVAL '10' SECOND, INTERVAL '1' MINUTE)
      GROUP BY house_id, household_id, plug_id, window_start, window_end)
USING (window_end, house_id, household_id, plug_id);

-- W3
CREATE TEMPORARY VIEW recent AS
SELECT * FROM HOP(TABLE loads, DESCRIPTOR(event_time), INTERVAL '10' SECOND, INTERVAL '5' MINUTE);
SELECT recent.window_end, count(*)
FROM recent
JOIN (SELECT window_start, window_end, avg(watts) AS mean FROM recent GROUP BY window_start, window_end) overall
  ON recent.window_start = overall.window_start AND recent.window_end = overall.window_end AND watts > mean
GROUP BY recent.window_start, recent.window_end;

-- W4
SELECT window_end, house_id, household_id, plug_id, avg(watts), max(watts)
FROM HOP(TABLE loads, DESCRIPTOR(event_time), INTERVAL '1' SECOND, INTERVAL '5' MINUTE)
GROUP BY house_id, household_id, plug_id, window_start, window_end;
