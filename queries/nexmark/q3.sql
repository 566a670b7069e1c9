-- The sellers from three states who have auctions in category 10.
CREATE TABLE events (
  dateTime AS coalesce(bid.dateTime, auction.dateTime, person.dateTime),
  WATERMARK FOR dateTime AS dateTime - INTERVAL '4' SECOND
) WITH (connector = 'nexmark');
CREATE VIEW person AS SELECT person.id, person.name, person.city, person.state, dateTime
  FROM events WHERE event_type = 0;
CREATE VIEW auction AS SELECT auction.id, auction.itemName, auction.description, auction.initialBid,
  auction.reserve, dateTime, auction.expires, auction.seller, auction.category, auction.extra
  FROM events WHERE event_type = 1;

SELECT name, city, state, a.id
FROM auction a JOIN person p ON a.seller = p.id
WHERE category = 10 AND state IN ('OR', 'ID', 'CA');
