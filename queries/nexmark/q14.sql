-- Bids in a range of prices, with the time of day and a function of their text.
CREATE TABLE events (
  dateTime AS coalesce(bid.dateTime, auction.dateTime, person.dateTime),
  WATERMARK FOR dateTime AS dateTime - INTERVAL '4' SECOND
) WITH (connector = 'nexmark');
CREATE VIEW bid AS SELECT bid.auction, bid.bidder, bid.price, bid.channel, bid.url, dateTime, bid.extra
  FROM events WHERE event_type = 2;
CREATE MACRO count_char(text, letter) AS length(text) - length(replace(text, letter, ''));

SELECT auction, bidder, 0.908 * price AS price,
       CASE WHEN hour(dateTime) BETWEEN 8 AND 18 THEN 'day'
            WHEN hour(dateTime) <= 6 OR hour(dateTime) >= 20 THEN 'night'
            ELSE 'other' END AS time_of_day,
       dateTime, extra, count_char(extra, 'c') AS c_count
FROM bid
WHERE 0.908 * bid.price > 1_000_000 AND 0.908 * bid.price < 50_000_000;
