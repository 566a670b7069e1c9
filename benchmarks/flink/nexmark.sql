SET 'table.exec.mini-batch.enabled' = 'true';
SET 'table.exec.mini-batch.allow-latency' = '2 s';
SET 'table.exec.mini-batch.size' = '65536';
CREATE TEMPORARY VIEW person AS
SELECT e.person.id, e.person.name, e.person.city, e.person.state, event_time FROM input e WHERE event_type = 0;
CREATE TEMPORARY VIEW auction AS
SELECT e.auction.id, e.auction.itemName, e.auction.description, e.auction.initialBid, e.auction.reserve,
       event_time, e.auction.expires, e.auction.seller, e.auction.category, e.auction.extra
FROM input e WHERE event_type = 1;
CREATE TEMPORARY VIEW bid AS
SELECT e.bid.auction, e.bid.bidder, e.bid.price, e.bid.channel, e.bid.url, event_time, e.bid.extra
FROM input e WHERE event_type = 2;

-- q0
SELECT auction, bidder, price, event_time, extra FROM bid;

-- q1
SELECT auction, bidder, 0.908 * price, event_time, extra FROM bid;

-- q2
SELECT auction, price FROM bid WHERE mod(auction, 123) = 0;

-- q3
SELECT name, city, state, a.id FROM auction a JOIN person p ON a.seller = p.id
WHERE category = 10 AND state IN ('OR', 'ID', 'CA');

-- q4
SELECT category, avg(CAST(price AS DOUBLE))
FROM (SELECT a.id, category, max(price) AS price
      FROM auction a JOIN bid b ON b.auction = a.id AND b.event_time BETWEEN a.event_time AND a.expires
      GROUP BY a.id, category)
GROUP BY category;

-- q5
CREATE TEMPORARY VIEW counts AS
SELECT window_start, window_end, auction, count(*) AS bids
FROM HOP(TABLE bid, DESCRIPTOR(event_time), INTERVAL '2' SECOND, INTERVAL '10' SECOND)
GROUP BY auction, window_start, window_end;
SELECT auction, c.bids
FROM counts c
JOIN (SELECT window_start, window_end, max(bids) AS bids FROM counts GROUP BY window_start, window_end) m
  ON c.window_start = m.window_start AND c.window_end = m.window_end AND c.bids >= m.bids;

-- q7
SELECT auction, b.price, bidder, event_time, extra
FROM bid b
JOIN (SELECT window_end, max(price) AS price FROM TUMBLE(TABLE bid, DESCRIPTOR(event_time), INTERVAL '10' SECOND)
      GROUP BY window_start, window_end) h
  ON b.price = h.price AND event_time BETWEEN window_end - INTERVAL '10' SECOND AND window_end;

-- q8
SELECT id, name, j.window_start
FROM (SELECT window_start, window_end, id, name
      FROM TUMBLE(TABLE person, DESCRIPTOR(event_time), INTERVAL '10' SECOND)
      GROUP BY id, name, window_start, window_end) j
JOIN (SELECT window_start, window_end, seller
      FROM TUMBLE(TABLE auction, DESCRIPTOR(event_time), INTERVAL '10' SECOND)
      GROUP BY seller, window_start, window_end) s
  ON id = seller AND j.window_start = s.window_start AND j.window_end = s.window_end;

-- q9
SELECT id, itemName, description, initialBid, reserve, event_time, expires, seller, category, extra,
       auction, bidder, price, bid_time, bid_extra
FROM (SELECT a.*, b.auction, bidder, price, b.event_time AS bid_time, b.extra AS bid_extra,
             row_number() OVER (PARTITION BY a.id ORDER BY price DESC, b.event_time, bidder) AS place
      FROM auction a JOIN bid b ON b.auction = a.id AND b.event_time BETWEEN a.event_time AND a.expires)
WHERE place = 1;

-- q10
SELECT auction, bidder, price, event_time, extra,
       date_format(event_time, 'yyyy-MM-dd'), date_format(event_time, 'HH:mm')
FROM bid;

-- q11
SELECT bidder, count(*), window_start, window_end
FROM SESSION(TABLE bid PARTITION BY bidder, DESCRIPTOR(event_time), INTERVAL '10' SECOND)
GROUP BY bidder, window_start, window_end;

-- q12
CREATE TEMPORARY VIEW seen AS SELECT *, proctime() AS seen_at FROM bid;
SELECT bidder, count(*), window_start, window_end
FROM TUMBLE(TABLE seen, DESCRIPTOR(seen_at), INTERVAL '10' SECOND)
GROUP BY bidder, window_start, window_end;

-- q13
SELECT auction, bidder, price, event_time, side_value(mod(auction, CAST(10000 AS BIGINT))) FROM bid;

-- q14
SELECT auction, bidder, 0.908 * price,
       CASE WHEN hour(event_time) BETWEEN 8 AND 18 THEN 'day'
            WHEN hour(event_time) <= 6 OR hour(event_time) >= 20 THEN 'night' ELSE 'other' END,
       event_time, extra, char_length(extra) - char_length(replace(extra, 'c', ''))
FROM bid WHERE 0.908 * price > 1000000 AND 0.908 * price < 50000000;

-- q15
SELECT CAST(CAST(event_time AS DATE) AS TIMESTAMP(3)),
       count(*),
       count(*) FILTER (WHERE price < 10000),
       count(*) FILTER (WHERE price >= 10000 AND price < 1000000),
       count(*) FILTER (WHERE price >= 1000000),
       count(DISTINCT bidder),
       count(DISTINCT bidder) FILTER (WHERE price < 10000),
       count(DISTINCT bidder) FILTER (WHERE price >= 10000 AND price < 1000000),
       count(DISTINCT bidder) FILTER (WHERE price >= 1000000),
       count(DISTINCT auction),
       count(DISTINCT auction) FILTER (WHERE price < 10000),
       count(DISTINCT auction) FILTER (WHERE price >= 10000 AND price < 1000000),
       count(DISTINCT auction) FILTER (WHERE price >= 1000000)
FROM bid GROUP BY CAST(event_time AS DATE);

-- q16
SELECT channel, CAST(CAST(event_time AS DATE) AS TIMESTAMP(3)), max(date_format(event_time, 'HH:mm')),
       count(*),
       count(*) FILTER (WHERE price < 10000),
       count(*) FILTER (WHERE price >= 10000 AND price < 1000000),
       count(*) FILTER (WHERE price >= 1000000),
       count(DISTINCT bidder),
       count(DISTINCT bidder) FILTER (WHERE price < 10000),
       count(DISTINCT bidder) FILTER (WHERE price >= 10000 AND price < 1000000),
       count(DISTINCT bidder) FILTER (WHERE price >= 1000000),
       count(DISTINCT auction),
       count(DISTINCT auction) FILTER (WHERE price < 10000),
       count(DISTINCT auction) FILTER (WHERE price >= 10000 AND price < 1000000),
       count(DISTINCT auction) FILTER (WHERE price >= 1000000)
FROM bid GROUP BY channel, CAST(event_time AS DATE);

-- q17
SELECT auction, CAST(CAST(event_time AS DATE) AS TIMESTAMP(3)),
       count(*),
       count(*) FILTER (WHERE price < 10000),
       count(*) FILTER (WHERE price >= 10000 AND price < 1000000),
       count(*) FILTER (WHERE price >= 1000000),
       min(price), max(price), avg(CAST(price AS DOUBLE)), sum(price)
FROM bid GROUP BY auction, CAST(event_time AS DATE);

-- q18
SELECT auction, bidder, price, channel, url, event_time, extra
FROM (SELECT *, row_number() OVER (PARTITION BY bidder, auction ORDER BY event_time DESC) AS place FROM bid)
WHERE place = 1;

-- q19
SELECT * FROM (SELECT *, row_number() OVER (PARTITION BY auction ORDER BY price DESC) AS place FROM bid)
WHERE place <= 10;

-- q20
SELECT auction, bidder, price, channel, url, b.event_time, b.extra, itemName, description, initialBid, reserve,
       CAST(a.event_time AS TIMESTAMP(3)), expires, seller, category, a.extra
FROM bid b JOIN auction a ON b.auction = a.id WHERE category = 10;

-- q21
SELECT auction, bidder, price, channel,
       CASE lower(channel) WHEN 'apple' THEN '0' WHEN 'google' THEN '1' WHEN 'facebook' THEN '2'
            WHEN 'baidu' THEN '3' ELSE regexp_extract(url, '(&|^)channel_id=([^&]*)', 2) END
FROM bid
WHERE lower(channel) IN ('apple', 'google', 'facebook', 'baidu') OR regexp(url, '(&|^)channel_id=');

-- q22
SELECT auction, bidder, price, channel,
       split_index(url, '/', 3), split_index(url, '/', 4), split_index(url, '/', 5)
FROM bid;
