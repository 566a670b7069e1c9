"""Eight application queries on the streams of `user_data`, held out while tuning on `user_cases`."""

from harness import QueryCase

# These queries call no windowing table function, so DuckDB runs the same SQL.
_COUNTRY_HOPS = """
    SELECT ts, card, cents, lag(country) OVER history AS came_from, country,
           epoch_ms(ts) - epoch_ms(lag(ts) OVER history) AS gap_ms
    FROM payments
    WHERE outcome = 'approved' AND country IS NOT NULL
    WINDOW history AS (PARTITION BY card ORDER BY ts)
    QUALIFY came_from <> country AND gap_ms < 30 * 60 * 1000
"""
_BUDGET_ALERTS = """
    SELECT ts, campaign, spent_micros // 1000000 AS dollars, spent_micros
    FROM (
      SELECT ts, campaign, price_micros,
             (sum(price_micros) OVER so_far)::BIGINT AS spent_micros
      FROM impressions
      WINDOW so_far AS (PARTITION BY campaign ORDER BY ts ROWS UNBOUNDED PRECEDING)
    )
    WHERE spent_micros // 1000000 > (spent_micros - price_micros) // 1000000
"""

CASES = {
    # A card is used in two countries within half an hour.
    "country_hops": QueryCase(_COUNTRY_HOPS),
    # The impression with which a campaign's total spend passes each further dollar.
    "budget_alerts": QueryCase(_BUDGET_ALERTS),
    # Spend on impressions that were not reported viewable within 30 seconds.
    "unseen_impressions": QueryCase(
        """
        WITH unseen AS (
          SELECT ts, campaign, price_micros
          FROM impressions i
          WHERE NOT EXISTS (
            FROM beacons b
            WHERE b.impression_id = i.impression_id AND b.kind = 'viewable'
              AND b.ts BETWEEN i.ts AND i.ts + INTERVAL 30 SECONDS
          )
        )
        SELECT window_end, campaign, count(*) AS unseen, sum(price_micros) AS refund_micros
        FROM TUMBLE(unseen, ts, INTERVAL 15 MINUTES)
        GROUP BY ALL
        """,
        """
        SELECT time_bucket(INTERVAL 15 MINUTES, i.ts) + INTERVAL 15 MINUTES AS window_end, campaign,
               count(*) AS unseen, sum(price_micros) AS refund_micros
        FROM impressions i
        ANTI JOIN (SELECT ts, impression_id FROM beacons WHERE kind = 'viewable') b
          ON b.impression_id = i.impression_id AND b.ts BETWEEN i.ts AND i.ts + INTERVAL 30 SECONDS
        GROUP BY ALL
        """,
    ),
    # Cards approved for the first time, by the country and size of that first payment.
    "new_cards": QueryCase(
        """
        WITH firsts AS (
          SELECT ts, country, cents
          FROM payments
          WHERE outcome = 'approved'
          QUALIFY row_number() OVER (PARTITION BY card ORDER BY ts) = 1
        )
        SELECT window_end, country, count(*) AS cards, avg(cents) AS first_cents
        FROM TUMBLE(firsts, ts, INTERVAL 10 MINUTES)
        GROUP BY ALL
        """,
        """
        WITH firsts AS (
          SELECT min(ts) AS first_ts, arg_min_null(country, ts) AS country, arg_min(cents, ts) AS cents
          FROM payments WHERE outcome = 'approved' GROUP BY card
        )
        SELECT time_bucket(INTERVAL 10 MINUTES, first_ts) + INTERVAL 10 MINUTES AS window_end, country,
               count(*) AS cards, avg(cents) AS first_cents
        FROM firsts
        GROUP BY ALL
        """,
    ),
    # Pumps that run warmer than in the same ten minutes of the hour before.
    "warming_pumps": QueryCase(
        """
        WITH means AS (
          SELECT window_end, device, avg(celsius) AS celsius
          FROM TUMBLE(telemetry, ts, INTERVAL 10 MINUTES)
          GROUP BY ALL
          HAVING count(celsius) >= 5
        )
        SELECT latest.window_end, latest.device, latest.celsius, earlier.celsius AS hour_ago
        FROM means latest JOIN means earlier
          ON latest.device = earlier.device AND latest.window_end = earlier.window_end + INTERVAL 1 HOUR
        WHERE latest.celsius > earlier.celsius + 1
        """,
        """
        WITH means AS MATERIALIZED (
          SELECT time_bucket(INTERVAL 10 MINUTES, ts) + INTERVAL 10 MINUTES AS window_end, device,
                 avg(celsius) AS celsius
          FROM telemetry
          GROUP BY ALL
          HAVING count(celsius) >= 5
        )
        SELECT latest.window_end, latest.device, latest.celsius, earlier.celsius AS hour_ago
        FROM means latest JOIN means earlier
          ON latest.device = earlier.device AND latest.window_end = earlier.window_end + INTERVAL 1 HOUR
        WHERE latest.celsius > earlier.celsius + 1
        """,
    ),
    # Symbols that are quoted much more than they are traded, from the two feeds merged.
    "quote_stuffing": QueryCase(
        """
        WITH tape AS (
          SELECT ts, symbol, 1 AS is_quote, 0 AS shares FROM quotes
          UNION ALL
          SELECT ts, symbol, 0, shares FROM trades
        )
        SELECT window_end, symbol, sum(is_quote) AS quoted, sum(1 - is_quote) AS traded, sum(shares) AS volume
        FROM TUMBLE(tape, ts, INTERVAL 1 MINUTE)
        GROUP BY ALL
        HAVING quoted >= 5 AND quoted > 3 * traded
        """,
        """
        WITH tape AS (
          SELECT ts, symbol, 1 AS is_quote, 0 AS shares FROM quotes
          UNION ALL
          SELECT ts, symbol, 0, shares FROM trades
        )
        SELECT date_trunc('minute', ts) + INTERVAL 1 MINUTE AS window_end, symbol,
               sum(is_quote) AS quoted, count(*) - sum(is_quote) AS traded, sum(shares) AS volume
        FROM tape
        GROUP BY ALL
        HAVING quoted >= 5 AND quoted > 3 * traded
        """,
    ),
    # A dashboard's Apdex score, by service and class of status, with subtotals and a total.
    "apdex_rollup": QueryCase(
        """
        WITH timed AS (
          SELECT ts, service, status // 100 AS status_class, ms FROM requests WHERE ms IS NOT NULL
        )
        SELECT window_end, service, status_class, count(*) AS calls, max(ms) AS worst_ms,
               avg(CASE WHEN ms <= 100 THEN 1 WHEN ms <= 400 THEN 0.5 ELSE 0 END) AS apdex
        FROM TUMBLE(timed, ts, INTERVAL 1 MINUTE)
        GROUP BY window_end, ROLLUP (service, status_class)
        """,
        """
        WITH cells AS (
          SELECT date_trunc('minute', ts) AS minute, service, status // 100 AS status_class,
                 count(*) AS n, max(ms) AS worst, sum((ms <= 100)::INT + (ms <= 400)::INT) AS halves
          FROM requests WHERE ms IS NOT NULL GROUP BY ALL
        )
        SELECT minute + INTERVAL 1 MINUTE AS window_end, service, status_class, sum(n)::BIGINT AS calls,
               max(worst) AS worst_ms, sum(halves) / (2 * sum(n)) AS apdex
        FROM cells
        GROUP BY minute, ROLLUP (service, status_class)
        """,
    ),
    # Pairs of products that the same shoppers looked at in the same half hour.
    "viewed_together": QueryCase(
        """
        WITH seen AS (
          SELECT DISTINCT window_end, shopper, product
          FROM TUMBLE(pageviews, ts, INTERVAL 30 MINUTES)
          WHERE action = 'view' AND shopper IS NOT NULL
        )
        SELECT a.window_end, a.product, b.product AS also_viewed, count(*) AS shoppers
        FROM seen a JOIN seen b
          ON a.window_end = b.window_end AND a.shopper = b.shopper AND a.product < b.product
        GROUP BY ALL
        HAVING shoppers >= 3
        """,
        """
        WITH seen AS MATERIALIZED (
          SELECT DISTINCT time_bucket(INTERVAL 30 MINUTES, ts) + INTERVAL 30 MINUTES AS window_end,
                 shopper, product
          FROM pageviews
          WHERE action = 'view' AND shopper IS NOT NULL
        )
        SELECT a.window_end, a.product, b.product AS also_viewed, count(*) AS shoppers
        FROM seen a JOIN seen b
          ON a.window_end = b.window_end AND a.shopper = b.shopper AND a.product < b.product
        GROUP BY ALL
        HAVING shoppers >= 3
        """,
    ),
}
