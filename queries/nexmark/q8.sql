-- People who opened an auction in the ten-second window in which they registered.
CREATE TABLE events (
  dateTime AS coalesce(bid.dateTime, auction.dateTime, person.dateTime),
  WATERMARK FOR dateTime AS dateTime - INTERVAL '4' SECOND
) WITH (connector = 'nexmark');
CREATE VIEW person AS SELECT person.id, person.name, person.city, person.state, dateTime
  FROM events WHERE event_type = 0;
CREATE VIEW auction AS SELECT auction.id, auction.itemName, auction.description, auction.initialBid,
  auction.reserve, dateTime, auction.expires, auction.seller, auction.category, auction.extra
  FROM events WHERE event_type = 1;

WITH joined AS (
  SELECT DISTINCT window_start, id, name FROM TUMBLE(person, dateTime, INTERVAL 10 SECONDS)
), selling AS (
  SELECT DISTINCT window_start, seller FROM TUMBLE(auction, dateTime, INTERVAL 10 SECONDS)
)
SELECT id, name, j.window_start
FROM joined j JOIN selling s ON j.id = s.seller AND j.window_start = s.window_start;
