-- Every ten seconds, counts the loads of the past five minutes that exceed the mean of them all.
CREATE VIEW recent AS
FROM HOP(plugs, ts, INTERVAL '10 seconds', INTERVAL '5 minutes') WHERE property = 1;

SELECT recent.window_end, count(*) AS above
FROM recent
JOIN (SELECT window_end, avg(value) AS mean FROM recent GROUP BY window_end) AS overall
  ON recent.window_end = overall.window_end AND recent.value > overall.mean
GROUP BY recent.window_end;
