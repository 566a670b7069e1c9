"""Generates the input of the application queries: skewed, slightly out-of-order streams with NULLs."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

START_TIME = np.datetime64("2026-03-02T08:00:00", "us")
SECOND = 1_000_000
DURATION = 4 * 3600 * SECOND
MERCHANT_COUNT = 20_000
CAMPAIGN_COUNT = 2_000
SYMBOL_COUNT = 3_000


def generate_inputs(row_count: int) -> dict[str, pa.Table]:
    """Return the streams, each of `row_count` rows over four hours, and the table `merchants`."""
    rng = np.random.default_rng(20260302)
    return {
        **_generate_payments(rng, row_count),
        **_generate_ads(rng, row_count),
        **_generate_requests(rng, row_count),
        **_generate_telemetry(rng, row_count),
        **_generate_market_data(rng, row_count),
        **_generate_pageviews(rng, row_count),
    }


def _draw_timestamps(rng: np.random.Generator, row_count: int) -> np.ndarray:
    """Return strictly ascending timestamps, so that no result depends on a tie. The rate is sinusoidal."""
    gaps = rng.exponential(size=row_count) / (1 + 0.5 * np.sin(np.linspace(0, 3 * np.pi, row_count)))
    elapsed = np.cumsum(gaps)
    return START_TIME + (elapsed / elapsed[-1] * DURATION).astype(np.int64) + np.arange(row_count)


def _build_stream(rng: np.random.Generator, ts: np.ndarray, **columns: object) -> pa.Table:
    """Return a table in arrival order, in which one row in twenty is delayed by up to two seconds."""
    delay = rng.integers(0, 2 * SECOND, len(ts))
    delay[rng.random(len(ts)) >= 0.05] = 0
    return pa.table({"ts": ts, **columns}).take(np.argsort(ts + delay, kind="stable"))


def _draw_zipf_keys(rng: np.random.Generator, key_count: int, row_count: int, exponent: float) -> np.ndarray:
    """Draw from a Zipf distribution whose ranks are a random permutation of the keys."""
    weights = np.arange(1, key_count + 1) ** -exponent
    return rng.choice(rng.permutation(key_count), row_count, p=weights / weights.sum())


def _format_identifiers(prefix: str, numbers: np.ndarray, null_mask: np.ndarray | None = None) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pa.array(numbers, mask=null_mask).cast(pa.string()), "")


def _draw_weighted_values(rng: np.random.Generator, row_count: int, weights: dict[object, float]) -> pa.Array:
    probabilities = np.array(list(weights.values()))
    return pa.array(list(weights)).take(
        rng.choice(len(probabilities), row_count, p=probabilities / probabilities.sum())
    )


def _generate_payments(rng: np.random.Generator, row_count: int) -> dict[str, pa.Table]:
    card = _draw_zipf_keys(rng, max(row_count // 12, 10), row_count, 0.6)
    countries = pa.array(["US", "GB", "DE", "FR", "BR", "IN", "JP", "NG"])
    country = np.where(rng.random(row_count) < 0.02, rng.integers(0, 8, row_count), card % 8)
    payments = _build_stream(
        rng,
        _draw_timestamps(rng, row_count),
        card=_format_identifiers("tok_", 4_000_000_000_000 + card * 7_919),
        merchant_id=_draw_zipf_keys(rng, MERCHANT_COUNT + 200, row_count, 1.0),  # 200 are not in `merchants`.
        cents=rng.lognormal(7.8, 1.1, row_count).astype(np.int64) + 1,
        country=countries.take(pa.array(country, mask=rng.random(row_count) < 0.01)),
        outcome=_draw_weighted_values(rng, row_count, {"approved": 92, "declined": 7, "error": 1}),
    )
    categories = {"grocery": 30, "dining": 25, "fuel": 15, "travel": 10, "digital": 15, "gambling": 5}
    merchants = {
        "merchant_id": np.arange(MERCHANT_COUNT),
        "category": _draw_weighted_values(rng, MERCHANT_COUNT, categories),
        "fee_bps": rng.integers(80, 350, MERCHANT_COUNT),
    }
    return {"payments": payments, "merchants": pa.table(merchants)}


def _generate_ads(rng: np.random.Generator, row_count: int) -> dict[str, pa.Table]:
    """Return impressions, each followed by zero or more beacons after 20 seconds on average."""
    ts = _draw_timestamps(rng, row_count)
    ids = rng.integers(1, 2**62, row_count)
    impressions = _build_stream(
        rng,
        ts,
        impression_id=ids,
        campaign=_format_identifiers("cmp-", _draw_zipf_keys(rng, CAMPAIGN_COUNT, row_count, 1.1)),
        viewer=_format_identifiers(
            "v", _draw_zipf_keys(rng, max(row_count // 8, 10), row_count, 0.7), rng.random(row_count) < 0.15
        ),
        price_micros=rng.integers(200, 9_000, row_count),
    )
    impression_indices = rng.integers(0, row_count, row_count)
    beacons = _build_stream(
        rng,
        ts[impression_indices] + rng.exponential(20 * SECOND, row_count).astype(np.int64),
        impression_id=ids[impression_indices],
        kind=_draw_weighted_values(rng, row_count, {"viewable": 70, "hover": 26, "click": 4}),
    )
    return {"impressions": impressions, "beacons": beacons}


def _generate_requests(rng: np.random.Generator, row_count: int) -> dict[str, pa.Table]:
    path_prefixes = {
        "/api/orders/": 30,
        "/api/users/": 20,
        "/api/search/": 15,
        "/static/img/": 30,
        "/login/": 5,
    }
    requests = _build_stream(
        rng,
        _draw_timestamps(rng, row_count),
        service=_format_identifiers("svc-", _draw_zipf_keys(rng, 60, row_count, 1.2)),
        path=pc.binary_join_element_wise(
            _draw_weighted_values(rng, row_count, path_prefixes),
            _format_identifiers("", rng.zipf(1.3, row_count)),
            "",
        ),
        status=_draw_weighted_values(
            rng, row_count, {200: 88, 304: 5, 401: 2, 404: 3, 500: 1.5, 503: 0.5}
        ).cast(pa.int16()),
        ms=pa.array(rng.lognormal(3.5, 1.0, row_count), mask=rng.random(row_count) < 0.005),
    )
    return {"requests": requests}


def _generate_telemetry(rng: np.random.Generator, row_count: int) -> dict[str, pa.Table]:
    device = _draw_zipf_keys(rng, max(row_count // 500, 10), row_count, 0.2)
    celsius = 40 + device % 30 + rng.normal(0, 1.5, row_count)
    celsius[rng.random(row_count) < 0.002] += 25  # Spikes.
    telemetry = _build_stream(
        rng,
        _draw_timestamps(rng, row_count),
        device=_format_identifiers("plant-7/pump-", device),
        celsius=pa.array(celsius, mask=rng.random(row_count) < 0.03),
    )
    return {"telemetry": telemetry}


def _generate_market_data(rng: np.random.Generator, row_count: int) -> dict[str, pa.Table]:
    symbols = _draw_zipf_keys(rng, SYMBOL_COUNT, 2 * row_count, 1.0)
    trade_symbols, quote_symbols = np.split(symbols, 2)
    trades = _build_stream(
        rng,
        _draw_timestamps(rng, row_count),
        symbol=_format_identifiers("S", trade_symbols),
        price=np.round(20 + trade_symbols % 400 + rng.normal(0, 0.05, row_count), 2),
        shares=100 * rng.geometric(0.4, row_count),
    )
    bid = np.round(20 + quote_symbols % 400 + rng.normal(-0.02, 0.03, row_count), 2)
    quotes = _build_stream(
        rng,
        _draw_timestamps(rng, row_count),
        symbol=_format_identifiers("S", quote_symbols),
        bid=bid,
        ask=bid + rng.integers(1, 8, row_count) / 100,
    )
    return {"trades": trades, "quotes": quotes}


def _generate_pageviews(rng: np.random.Generator, row_count: int) -> dict[str, pa.Table]:
    """Return page views in sessions of a few minutes. A shopper can have several sessions."""
    visit_count = max(row_count // 10, 10)
    visit = rng.integers(0, visit_count, row_count)
    shopper = _draw_zipf_keys(rng, visit_count, visit_count, 0.5)[visit]
    action = rng.choice(3, row_count, p=[0.88, 0.1, 0.02])
    pageviews = _build_stream(
        rng,
        _draw_timestamps(rng, visit_count)[visit] + rng.exponential(90 * SECOND, row_count).astype(np.int64),
        shopper=_format_identifiers("u-", shopper, rng.random(row_count) < 0.05),
        product=_format_identifiers("sku-", _draw_zipf_keys(rng, 100_000, row_count, 0.9)),
        action=pa.array(["view", "cart", "buy"]).take(action),
        cents=pa.array(rng.integers(300, 20_000, row_count), mask=action != 2),
    )
    return {"pageviews": pageviews}
