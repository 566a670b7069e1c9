"""Ten application queries on the streams of `user_data`. They were used to tune the engine."""

from harness import QueryCase

# These queries call no windowing table function, so DuckDB runs the same SQL.
_CARD_VELOCITY = """
    SELECT ts, card, count(*) OVER recent AS attempts, sum(cents) OVER recent AS recent_cents
    FROM payments
    WINDOW recent AS (PARTITION BY card ORDER BY ts RANGE INTERVAL 10 MINUTES PRECEDING)
    QUALIFY attempts >= 5 AND recent_cents > 40000
"""
_TEMPERATURE_SPIKES = """
    SELECT ts, device, celsius, avg(celsius) OVER earlier AS usual
    FROM telemetry
    WHERE celsius IS NOT NULL
    WINDOW earlier AS (PARTITION BY device ORDER BY ts ROWS BETWEEN 30 PRECEDING AND 1 PRECEDING)
    QUALIFY count(*) OVER earlier >= 10 AND celsius > usual + 5 * stddev_samp(celsius) OVER earlier
"""

CASES = {
    "card_velocity": QueryCase(_CARD_VELOCITY),
    "merchant_fees": QueryCase(
        """
        SELECT window_end, coalesce(category, 'unknown') AS sector, country, count(*) AS attempts,
               count(*) FILTER (outcome = 'declined') AS declined,
               sum(cents * fee_bps) FILTER (outcome = 'approved') / 1e6 AS fees
        FROM TUMBLE(payments, ts, INTERVAL 5 MINUTES) LEFT JOIN merchants USING (merchant_id)
        GROUP BY ALL
        """,
        """
        SELECT time_bucket(INTERVAL 5 MINUTES, ts) + INTERVAL 5 MINUTES AS window_end,
               coalesce(category, 'unknown') AS sector, country, count(*) AS attempts,
               count(*) FILTER (outcome = 'declined') AS declined,
               sum(cents * fee_bps) FILTER (outcome = 'approved') / 1e6 AS fees
        FROM payments LEFT JOIN merchants USING (merchant_id)
        GROUP BY ALL
        """,
    ),
    "click_attribution": QueryCase(
        """
        WITH clicked AS (
          SELECT i.ts, i.campaign, i.price_micros, epoch_ms(b.ts) - epoch_ms(i.ts) AS delay_ms
          FROM impressions i JOIN beacons b
            ON b.impression_id = i.impression_id AND b.ts BETWEEN i.ts AND i.ts + INTERVAL 1 MINUTE
          WHERE b.kind = 'click'
        )
        SELECT window_end, campaign, count(*) AS clicks, sum(price_micros) AS spend, avg(delay_ms) AS mean_ms
        FROM TUMBLE(clicked, ts, INTERVAL 10 MINUTES)
        GROUP BY ALL
        """,
        """
        SELECT time_bucket(INTERVAL 10 MINUTES, i.ts) + INTERVAL 10 MINUTES AS window_end, campaign,
               count(*) AS clicks, sum(price_micros) AS spend, avg(epoch_ms(b.ts) - epoch_ms(i.ts)) AS mean_ms
        FROM impressions i JOIN beacons b
          ON b.impression_id = i.impression_id AND b.ts BETWEEN i.ts AND i.ts + INTERVAL 1 MINUTE
        WHERE b.kind = 'click'
        GROUP BY ALL
        """,
    ),
    "campaign_reach": QueryCase(
        """
        SELECT window_end, campaign, count(*) AS shown, count(DISTINCT viewer) AS reach
        FROM CUMULATE(impressions, ts, INTERVAL 10 MINUTES, INTERVAL 1 HOUR)
        GROUP BY ALL
        """,
        """
        WITH steps AS (
          SELECT time_bucket(INTERVAL 10 MINUTES, ts) AS step, campaign, viewer, count(*) AS n
          FROM impressions GROUP BY ALL
        ), firsts AS (
          SELECT date_trunc('hour', step) AS hour, campaign, viewer, min(step) AS step
          FROM steps WHERE viewer IS NOT NULL GROUP BY ALL
        ), gains AS (
          SELECT step, campaign, sum(n) AS shown, 0 AS reach FROM steps GROUP BY step, campaign
          UNION ALL
          SELECT step, campaign, 0, count(*) FROM firsts GROUP BY step, campaign
        )
        SELECT step + to_minutes(10 * k) AS window_end, campaign,
               sum(shown)::BIGINT AS shown, sum(reach)::BIGINT AS reach
        FROM gains, range(1, 7) AS _(k)
        WHERE minute(step) + 10 * k <= 60
        GROUP BY ALL
        """,
    ),
    "route_latency": QueryCase(
        """
        SELECT window_end, service, regexp_replace(path, '[0-9]+$', ':id') AS route, count(*) AS calls,
               quantile_cont(ms, 0.5) AS p50, quantile_cont(ms, 0.99) AS p99
        FROM TUMBLE(requests, ts, INTERVAL 1 MINUTE)
        WHERE path NOT LIKE '/static/%'
        GROUP BY ALL
        """,
        """
        SELECT window_end, service, route, calls, q[1] AS p50, q[2] AS p99
        FROM (
          SELECT date_trunc('minute', ts) + INTERVAL 1 MINUTE AS window_end, service,
                 regexp_replace(path, '[0-9]+$', ':id') AS route, count(*) AS calls,
                 quantile_cont(ms, [0.5, 0.99]) AS q
          FROM requests
          WHERE path NOT LIKE '/static/%'
          GROUP BY ALL
        )
        """,
    ),
    "error_budget": QueryCase(
        """
        SELECT window_end, service, count(*) AS calls, count(*) FILTER (status >= 500) AS errors
        FROM HOP(requests, ts, INTERVAL 30 SECONDS, INTERVAL 10 MINUTES)
        GROUP BY ALL
        HAVING calls >= 50 AND errors * 40 > calls
        """,
        """
        WITH slices AS (
          SELECT time_bucket(INTERVAL 30 SECONDS, ts) AS slice, service, count(*) AS n,
                 count(*) FILTER (status >= 500) AS failed
          FROM requests GROUP BY ALL
        )
        SELECT slice + to_seconds(30 * k) AS window_end, service,
               sum(n)::BIGINT AS calls, sum(failed)::BIGINT AS errors
        FROM slices, range(1, 21) AS _(k)
        GROUP BY ALL
        HAVING calls >= 50 AND errors * 40 > calls
        """,
    ),
    "temperature_spikes": QueryCase(_TEMPERATURE_SPIKES),
    "effective_spread": QueryCase(
        """
        WITH priced AS (
          SELECT t.ts, t.symbol, price, shares, (bid + ask) / 2 AS mid
          FROM trades t ASOF JOIN quotes q ON t.symbol = q.symbol AND t.ts >= q.ts
        )
        SELECT window_end, symbol, sum(shares) AS volume, sum(price * shares) / sum(shares) AS vwap,
               avg(2 * abs(price - mid)) AS spread, arg_max(price, ts) AS last_price
        FROM TUMBLE(priced, ts, INTERVAL 5 MINUTES)
        GROUP BY ALL
        """,
        """
        SELECT time_bucket(INTERVAL 5 MINUTES, t.ts) + INTERVAL 5 MINUTES AS window_end, t.symbol,
               sum(shares) AS volume, sum(price * shares) / sum(shares) AS vwap,
               avg(2 * abs(price - (bid + ask) / 2)) AS spread, arg_max(price, t.ts) AS last_price
        FROM trades t ASOF JOIN quotes q ON t.symbol = q.symbol AND t.ts >= q.ts
        GROUP BY ALL
        """,
    ),
    "abandoned_carts": QueryCase(
        """
        WITH known AS (FROM pageviews WHERE shopper IS NOT NULL)
        SELECT window_start, window_end, shopper, count(*) AS events,
               count(*) FILTER (action = 'cart') AS carted
        FROM SESSION(known PARTITION BY shopper, ts, INTERVAL 15 MINUTES)
        GROUP BY ALL
        HAVING carted > 0 AND count(cents) = 0
        """,
        """
        WITH flagged AS (
          SELECT ts, shopper, action = 'cart' AS is_cart, cents,
                 ts > lag(ts) OVER (PARTITION BY shopper ORDER BY ts) + INTERVAL 15 MINUTES AS is_new
          FROM pageviews WHERE shopper IS NOT NULL
        ), numbered AS (
          SELECT *, count(*) FILTER (is_new) OVER (PARTITION BY shopper ORDER BY ts) AS visit FROM flagged
        )
        SELECT min(ts) AS window_start, max(ts) + INTERVAL 15 MINUTES AS window_end, shopper,
               count(*) AS events, count(*) FILTER (is_cart) AS carted
        FROM numbered
        GROUP BY shopper, visit
        HAVING carted > 0 AND count(cents) = 0
        """,
    ),
    "trending_products": QueryCase(
        """
        SELECT window_end, product, views,
               row_number() OVER (PARTITION BY window_end ORDER BY views DESC, product) AS place
        FROM (
          SELECT window_end, product, count(*) AS views
          FROM HOP(pageviews, ts, INTERVAL 5 MINUTES, INTERVAL 30 MINUTES)
          WHERE action = 'view'
          GROUP BY ALL
        )
        QUALIFY place <= 10
        """,
        """
        WITH slices AS (
          SELECT time_bucket(INTERVAL 5 MINUTES, ts) AS slice, product, count(*) AS n
          FROM pageviews WHERE action = 'view' GROUP BY ALL
        ), windows AS (
          SELECT slice + to_minutes(5 * k) AS window_end, product, sum(n)::BIGINT AS views
          FROM slices, range(1, 7) AS _(k) GROUP BY ALL
        )
        SELECT window_end, product, views,
               row_number() OVER (PARTITION BY window_end ORDER BY views DESC, product) AS place
        FROM windows
        QUALIFY place <= 10
        """,
    ),
}
