-- The highest bids of each ten-second tumbling window.
CREATE TABLE events (
  dateTime AS coalesce(bid.dateTime, auction.dateTime, person.dateTime),
  WATERMARK FOR dateTime AS dateTime - INTERVAL '4' SECOND
) WITH (connector = 'nexmark');
CREATE VIEW bid AS SELECT bid.auction, bid.bidder, bid.price, bid.channel, bid.url, dateTime, bid.extra
  FROM events WHERE event_type = 2;

WITH highest AS (
  SELECT window_end, max(price) AS price FROM TUMBLE(bid, dateTime, INTERVAL 10 SECONDS) GROUP BY ALL
)
SELECT auction, b.price, bidder, dateTime, extra
FROM bid b JOIN highest h
  ON b.price = h.price AND b.dateTime BETWEEN window_end - INTERVAL 10 SECONDS AND window_end;
