CREATE TABLE auctions (ts AS coalesce(bid.dateTime, auction.dateTime, person.dateTime), WATERMARK FOR ts AS ts)
WITH (connector = 'nexmark', events = '100000');
SELECT bid.price FROM auctions;
