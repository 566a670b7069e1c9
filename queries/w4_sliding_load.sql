-- A five-minute mean and peak for every plug, refreshed each second. In Flink's syntax.
SELECT window_end, house_id, household_id, plug_id,
       avg(`value`) AS mean,
       max(`value`) AS peak
FROM TABLE(HOP(TABLE plugs, DESCRIPTOR(ts), INTERVAL '1' SECOND, INTERVAL '5' MINUTE))
WHERE property = 1
GROUP BY window_end, house_id, household_id, plug_id;
