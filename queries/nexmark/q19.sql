-- The ten highest bids on each auction. For equal prices, the first to arrive ranks higher.
CREATE TABLE events (
  dateTime AS coalesce(bid.dateTime, auction.dateTime, person.dateTime),
  WATERMARK FOR dateTime AS dateTime - INTERVAL '4' SECOND
) WITH (connector = 'nexmark');
CREATE VIEW bid AS SELECT bid.auction, bid.bidder, bid.price, bid.channel, bid.url, dateTime, bid.extra
  FROM events WHERE event_type = 2;

SELECT *, row_number() OVER (PARTITION BY auction ORDER BY price DESC) AS rank
FROM bid
QUALIFY rank <= 10;
