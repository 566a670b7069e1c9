-- The auctions with the most bids in the last ten seconds, every two seconds.
CREATE TABLE events (
  dateTime AS coalesce(bid.dateTime, auction.dateTime, person.dateTime),
  WATERMARK FOR dateTime AS dateTime - INTERVAL '4' SECOND
) WITH (connector = 'nexmark');
CREATE VIEW bid AS SELECT bid.auction, bid.bidder, bid.price, bid.channel, bid.url, dateTime, bid.extra
  FROM events WHERE event_type = 2;

WITH counts AS (
  SELECT window_end, auction, count(*) AS bids
  FROM HOP(bid, dateTime, INTERVAL 2 SECONDS, INTERVAL 10 SECONDS)
  GROUP BY ALL
), most AS (
  SELECT window_end, max(bids) AS bids FROM counts GROUP BY ALL
)
SELECT auction, counts.bids
FROM counts JOIN most ON counts.window_end = most.window_end AND counts.bids >= most.bids;
