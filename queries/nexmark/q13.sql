-- Each bid with a value that is looked up in a table.
CREATE TABLE events (
  dateTime AS coalesce(bid.dateTime, auction.dateTime, person.dateTime),
  WATERMARK FOR dateTime AS dateTime - INTERVAL '4' SECOND
) WITH (connector = 'nexmark');
CREATE VIEW bid AS SELECT bid.auction, bid.bidder, bid.price, bid.channel, bid.url, dateTime, bid.extra
  FROM events WHERE event_type = 2;
CREATE VIEW side_input AS SELECT range AS key, range::VARCHAR AS value FROM range(10_000);

SELECT auction, bidder, price, dateTime, value
FROM bid JOIN side_input FOR SYSTEM_TIME AS OF proctime() ON auction % 10_000 = key;
