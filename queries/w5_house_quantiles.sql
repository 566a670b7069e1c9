-- Quantiles over the plugs of each house, refreshed each second.
-- The stream engine slides the windows, and DuckDB computes the quantiles.
SELECT window_end, house_id,
       median(mean) AS typical,
       quantile_cont(peak, 0.95) AS high
FROM (SELECT window_end, house_id, avg(value) AS mean, max(value) AS peak
      FROM HOP(plugs, ts, INTERVAL '1 second', INTERVAL '5 minutes')
      WHERE property = 1
      GROUP BY window_end, house_id, household_id, plug_id)
GROUP BY window_end, house_id;
