-- The mean load of every plug, minute by minute.
SELECT window_end, house_id, household_id, plug_id,
       avg(value) AS mean,
       count(*) AS readings
FROM TUMBLE(plugs, ts, INTERVAL '1 minute')
WHERE property = 1  -- 1 is load, 0 is work
GROUP BY window_end, house_id, household_id, plug_id;
