-- DEBS 2014 Grand Challenge, query 1. The load of each plug and house two slices ahead is predicted as
-- the mean of its load now and its median load in that slice of earlier days. A house's rows have no plug.
CREATE MACRO predictions(size) AS TABLE
WITH plug_loads AS (
  SELECT window_start, house_id, household_id, plug_id, avg(value) AS watts
  FROM TUMBLE(plugs, ts, size)
  WHERE property = 1
  GROUP BY ALL
), loads AS (
  -- NULL keys never match in a join, so a house's total has plug -1 until the final SELECT.
  SELECT window_start, house_id, household_id, plug_id, watts FROM plug_loads
  UNION ALL
  SELECT window_start, house_id, -1, -1, sum(watts) FROM plug_loads GROUP BY window_start, house_id
), history AS (
  SELECT window_start, house_id, household_id, plug_id, window_start::TIMESTAMP::TIME AS slice,
         median(watts) OVER (
           PARTITION BY house_id, household_id, plug_id, window_start::TIMESTAMP::TIME ORDER BY window_start
         ) AS usual
  FROM loads
)
SELECT size AS slice_length, now.window_start + 2 * size AS slice_start, now.house_id,
       nullif(now.household_id, -1) AS household_id, nullif(now.plug_id, -1) AS plug_id,
       (watts + coalesce(usual, watts)) / 2 AS predicted_watts
FROM loads now
ASOF LEFT JOIN history past
  ON now.house_id = past.house_id AND now.household_id = past.household_id AND now.plug_id = past.plug_id
  AND (now.window_start + 2 * size)::TIMESTAMP::TIME = past.slice
  AND now.window_start > past.window_start;

FROM predictions(INTERVAL 1 MINUTE)
UNION ALL FROM predictions(INTERVAL 5 MINUTES)
UNION ALL FROM predictions(INTERVAL 15 MINUTES)
UNION ALL FROM predictions(INTERVAL 1 HOUR)
UNION ALL FROM predictions(INTERVAL 2 HOURS);
