-- Each day's bids and prices for each auction.
CREATE TABLE events (
  dateTime AS coalesce(bid.dateTime, auction.dateTime, person.dateTime),
  WATERMARK FOR dateTime AS dateTime - INTERVAL '4' SECOND
) WITH (connector = 'nexmark');
CREATE VIEW bid AS SELECT bid.auction, bid.bidder, bid.price, bid.channel, bid.url, dateTime, bid.extra
  FROM events WHERE event_type = 2;

SELECT auction, dateTime::DATE AS day, count(*) AS bids,
       count(*) FILTER (price < 10_000) AS low_bids,
       count(*) FILTER (price >= 10_000 AND price < 1_000_000) AS middle_bids,
       count(*) FILTER (price >= 1_000_000) AS high_bids,
       min(price) AS least, max(price) AS most, avg(price) AS mean, sum(price) AS total
FROM bid
GROUP BY auction, day;
