-- Alerts when a plug has sent nothing for five minutes: its session is emitted when the watermark passes the gap.
-- The end of a bounded input closes every session, so each plug then gets an alert.
SELECT window_end AS alert_time, house_id, household_id, plug_id, max(ts) AS last_seen
FROM SESSION(plugs PARTITION BY (house_id, household_id, plug_id), ts, INTERVAL 5 MINUTES)
GROUP BY ALL;
