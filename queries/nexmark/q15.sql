-- Each day's bids, bidders and auctions, in all and by range of price.
CREATE TABLE events (
  dateTime AS coalesce(bid.dateTime, auction.dateTime, person.dateTime),
  WATERMARK FOR dateTime AS dateTime - INTERVAL '4' SECOND
) WITH (connector = 'nexmark');
CREATE VIEW bid AS SELECT bid.auction, bid.bidder, bid.price, bid.channel, bid.url, dateTime, bid.extra
  FROM events WHERE event_type = 2;

SELECT dateTime::DATE AS day,
       count(*) AS bids,
       count(*) FILTER (price < 10_000) AS low_bids,
       count(*) FILTER (price >= 10_000 AND price < 1_000_000) AS middle_bids,
       count(*) FILTER (price >= 1_000_000) AS high_bids,
       count(DISTINCT bidder) AS bidders,
       count(DISTINCT bidder) FILTER (price < 10_000) AS low_bidders,
       count(DISTINCT bidder) FILTER (price >= 10_000 AND price < 1_000_000) AS middle_bidders,
       count(DISTINCT bidder) FILTER (price >= 1_000_000) AS high_bidders,
       count(DISTINCT auction) AS auctions,
       count(DISTINCT auction) FILTER (price < 10_000) AS low_auctions,
       count(DISTINCT auction) FILTER (price >= 10_000 AND price < 1_000_000) AS middle_auctions,
       count(DISTINCT auction) FILTER (price >= 1_000_000) AS high_auctions
FROM bid
GROUP BY day;
