-- The houses whose median load was above 24 W, in two-minute windows that start each minute.
CREATE TABLE readings (
  WATERMARK FOR ts AS ts - INTERVAL '5' SECOND
) WITH (connector = 'smart_plugs', seconds = '180');

WITH plug_loads AS (
  SELECT window_end, house_id, household_id, plug_id, avg(value) AS watts
  FROM HOP(readings, ts, INTERVAL '1 minute', INTERVAL '2 minutes')
  WHERE property = 1
  GROUP BY ALL
)
SELECT window_end, house_id, round(median(watts), 1) AS median_watts, count(*) AS plugs
FROM plug_loads
GROUP BY ALL
HAVING median(watts) > 24;
