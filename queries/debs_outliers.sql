-- DEBS 2014 Grand Challenge, query 2. Each house's share of plugs whose median load lies above the median
-- load of all plugs, over the last hour and over the last 24.
CREATE MACRO outliers(slide, size) AS TABLE
WITH readings AS (
  FROM HOP(plugs, ts, slide, size) WHERE property = 1
), plug_medians AS (
  SELECT window_end, house_id, household_id, plug_id, median(value) AS watts FROM readings GROUP BY ALL
), overall AS (
  SELECT window_end, median(value) AS usual FROM readings GROUP BY ALL
)
SELECT size AS span, window_end, house_id, 100 * avg((watts > usual)::INT) AS percentage
FROM plug_medians JOIN overall USING (window_end)
GROUP BY window_end, house_id;

FROM outliers(INTERVAL 15 MINUTES, INTERVAL 1 HOUR)
UNION ALL FROM outliers(INTERVAL 4 HOURS, INTERVAL 24 HOURS);
