"""The events of the Nexmark benchmark: people, the auctions that they open, and their bids.

Of every 50 events, the first is a person, the next three are auctions and the rest are bids. Each value is
a hash of the event's number, or is selected by such a hash from a list of strings.
"""

import functools
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedopt.connectors.batch_utils import build_record_batch
from fedopt.connectors.connector import SourceConnector
from fedopt.connectors.generators.base import GeneratorSource
from fedopt.connectors.options import ConnectorOptions
from fedopt.execution.batch import Integers, from_numpy, take_rows

_INTEGER = pa.int64()
_TEXT = pa.string()
_TIME = pa.timestamp("ms")
_PERSON_TYPE = pa.struct(
    {
        "id": _INTEGER,
        "name": _TEXT,
        "emailAddress": _TEXT,
        "creditCard": _TEXT,
        "city": _TEXT,
        "state": _TEXT,
        "dateTime": _TIME,
        "extra": _TEXT,
    }
)
_AUCTION_TYPE = pa.struct(
    {
        "id": _INTEGER,
        "itemName": _TEXT,
        "description": _TEXT,
        "initialBid": _INTEGER,
        "reserve": _INTEGER,
        "dateTime": _TIME,
        "expires": _TIME,
        "seller": _INTEGER,
        "category": _INTEGER,
        "extra": _TEXT,
    }
)
_BID_TYPE = pa.struct(
    {
        "auction": _INTEGER,
        "bidder": _INTEGER,
        "price": _INTEGER,
        "channel": _TEXT,
        "url": _TEXT,
        "dateTime": _TIME,
        "extra": _TEXT,
    }
)
_SCHEMA = pa.schema(
    {"event_type": pa.int32(), "person": _PERSON_TYPE, "auction": _AUCTION_TYPE, "bid": _BID_TYPE}
)
_EVENT_TYPE_CYCLE = np.repeat(np.arange(3, dtype=np.int32), [1, 3, 46])
_CYCLE_LENGTH = len(_EVENT_TYPE_CYCLE)
_START_MILLIS = 1_767_225_600_000  # 2026-01-01
_FIRST_ID = 1_000
_HOT_ID_INTERVAL = 100
"""One id in this many is hot, until the next hot one appears."""
_OPEN_AUCTION_COUNT = 100
_ACTIVE_PERSON_COUNT = 1_000
_ID_LEAD = 10
"""An event may refer to a person or an auction this many ids before that appears."""
_NAMED_CHANNELS = ("Apple", "Google", "Facebook", "Baidu")
_NUMBERED_CHANNEL_COUNT = 10_000
_STATES = ("AZ", "CA", "ID", "OR", "WA", "WY")
_CITIES = ("Tucson", "Fresno", "Boise", "Salem", "Tacoma", "Casper", "Mesa", "Eugene", "Yakima", "Cody")


class NexmarkConnector(SourceConnector):
    """The connector `nexmark`."""

    source_options = ("events", "rate", "seed")

    def create_source(self, declared: pa.Schema, options: ConnectorOptions) -> NexmarkSource:
        return NexmarkSource(declared, options)


class _StringChoices(NamedTuple):
    """A column of strings, as `indexes` into a `dictionary` whose last entry is the empty string."""

    dictionary: pa.Array
    indexes: Integers


type _FieldValues = NDArray[np.generic] | _StringChoices


class NexmarkSource(GeneratorSource):
    """All events as one stream, with one struct column for each event type."""

    label = "the nexmark generator"

    def __init__(self, declared: pa.Schema, options: ConnectorOptions) -> None:
        event_count = options.get_integer("events", maximum=10**12)
        super().__init__(_SCHEMA, declared, options, 1_000_000 if event_count is None else event_count)
        self._rate = options.get_integer("rate", minimum=1) or 10_000
        self._seed = options.get_integer("seed") or 0

    def generate(self, schema: pa.Schema, row_indexes: range) -> pa.RecordBatch:
        event_numbers = np.arange(row_indexes.start, row_indexes.stop)
        event_types = _EVENT_TYPE_CYCLE[event_numbers % _CYCLE_LENGTH]
        arrays = {"event_type": from_numpy(event_types, pa.int32())}
        generators = {
            "person": _EventGenerator.generate_people,
            "auction": _EventGenerator.generate_auctions,
            "bid": _EventGenerator.generate_bids,
        }
        for event_type, (name, generate_fields) in enumerate(generators.items()):
            if name in schema.names:
                has_type = event_types == event_type
                fields = generate_fields(_EventGenerator(event_numbers[has_type], self._rate, self._seed))
                arrays[name] = pa.StructArray.from_arrays(
                    [_scatter_values(values, has_type) for values in fields],
                    fields=list(_SCHEMA.field(name).type),
                    mask=pc.not_equal(arrays["event_type"], event_type),
                )
        return build_record_batch([arrays[name] for name in schema.names], schema, len(row_indexes))


class _EventGenerator:
    """Generates the struct fields, in schema order, of some events of one type."""

    def __init__(self, event_numbers: Integers, rate: int, seed: int) -> None:
        """`rate` is the number of events per second of event time."""
        self._event_numbers = event_numbers
        self._rate = rate
        self._seed = seed
        self._latest_person, cycle_offsets = np.divmod(event_numbers, _CYCLE_LENGTH)
        self._latest_auction = 3 * self._latest_person + np.minimum(cycle_offsets, 3) - 1
        self._millis = _START_MILLIS + event_numbers * 1_000 // rate

    def generate_people(self) -> list[_FieldValues]:
        """Return the values of each field of the `person` struct in schema order, one per event."""
        return [
            _FIRST_ID + self._latest_person,
            self._choose_strings("person 0", _build_words(5, 14)),
            self._choose_strings("person 1", _build_words(12, 24)),
            self._choose_strings("person 2", _build_card_numbers()),
            self._choose_strings("person 3", _build_dictionary(_CITIES)),
            self._choose_strings("person 4", _build_dictionary(_STATES)),
            self._get_times(),
            self._choose_strings("extra", _build_words(100, 160)),
        ]

    def generate_auctions(self) -> list[_FieldValues]:
        """Return the values of each field of the `auction` struct in schema order, one per event."""
        # On average, an auction lasts until `_OPEN_AUCTION_COUNT` more have opened.
        max_duration_millis = 2 * _OPEN_AUCTION_COUNT * _CYCLE_LENGTH * 1_000 // (3 * self._rate)
        initial_bids = self._draw_prices("opening")
        return [
            _FIRST_ID + self._latest_auction,
            self._choose_strings("item", _build_words(8, 20)),
            self._choose_strings("description", _build_words(30, 100)),
            initial_bids,
            initial_bids + self._draw_prices("reserve"),
            self._get_times(),
            self._get_times(1 + self._draw_integers("length", max(max_duration_millis, 1))),
            self._draw_ids("seller", self._latest_person, _ACTIVE_PERSON_COUNT, hot_quarters=3),
            10 + self._draw_integers("category", 5),
            self._choose_strings("extra", _build_words(300, 440)),
        ]

    def generate_bids(self) -> list[_FieldValues]:
        """Return the values of each field of the `bid` struct in schema order, one per event."""
        # Half of the bids come through a named channel.
        draws = self._draw_integers("channel", 2 * _NUMBERED_CHANNEL_COUNT)
        named_count = len(_NAMED_CHANNELS)
        channels = np.where(draws < _NUMBERED_CHANNEL_COUNT, named_count + draws, draws % named_count)
        channel_names, channel_urls = _build_channels()
        return [
            self._draw_ids("auction", self._latest_auction, _OPEN_AUCTION_COUNT, hot_quarters=2),
            self._draw_ids("bidder", self._latest_person, _ACTIVE_PERSON_COUNT, hot_quarters=3),
            self._draw_prices("price"),
            _StringChoices(channel_names, channels),
            _StringChoices(channel_urls, channels),
            self._get_times(),
            self._choose_strings("extra", _build_words(54, 82)),
        ]

    def _draw_integers(self, salt: str, stop: Integers | int) -> Integers:
        """Return an integer in [0, `stop`) per event: SplitMix64's finalizer of its number and `salt`."""
        offset = np.uint64(zlib.crc32(f"{self._seed} {salt}".encode()) << 32)
        bits = (self._event_numbers.view(np.uint64) + offset) * np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            bits ^= bits >> np.uint64(shift)
            bits *= np.uint64(factor)
        return (bits >> np.uint64(33)).view(np.int64) * stop >> 31

    def _draw_ids(self, salt: str, latest: Integers, active_count: int, hot_quarters: int) -> Integers:
        """Return one person or auction id per event: the hot id with probability `hot_quarters` / 4.

        `latest` is the index of the newest person or auction at each event, and the hot index is `latest`
        rounded down to `_HOT_ID_INTERVAL`. The other indexes are uniform from `latest - active_count` to
        `latest + _ID_LEAD`. An id is its index plus `_FIRST_ID`. `salt` makes the draws independent of other
        fields.
        """
        oldest = np.maximum(latest - active_count, 0)
        uniform_ids = oldest + self._draw_integers(salt, latest - oldest + 1 + _ID_LEAD)
        is_hot = self._draw_integers(f"hot {salt}", 4) < hot_quarters
        return _FIRST_ID + np.where(is_hot, latest - latest % _HOT_ID_INTERVAL, uniform_ids)

    def _draw_prices(self, salt: str) -> Integers:
        """Return one price per event, log-uniform from 100 to 100 million, by a hash with `salt`."""
        return np.asarray(100 * np.exp(self._draw_integers(salt, 2**30) * (np.log(1e6) / 2**30)), np.int64)

    def _get_times(self, delay_millis: Integers | int = 0) -> NDArray[np.datetime64]:
        """Return the event time of each event plus `delay_millis`."""
        return (self._millis + delay_millis).view("datetime64[ms]")

    def _choose_strings(self, salt: str, dictionary: pa.Array) -> _StringChoices:
        """Choose one entry of `dictionary` per event by a hash with `salt`, never the final empty string."""
        return _StringChoices(dictionary, self._draw_integers(salt, len(dictionary) - 1))


def _scatter_values(values: _FieldValues, is_target_row: NDArray[np.bool_]) -> pa.Array:
    """Return an array with `values` at the target rows, and zero or the empty string at the others."""
    if isinstance(values, _StringChoices):
        indexes = np.full(len(is_target_row), len(values.dictionary) - 1, np.int64)
        indexes[is_target_row] = values.indexes
        return take_rows(values.dictionary, indexes)
    scattered_values = np.zeros(len(is_target_row), np.int64)
    scattered_values[is_target_row] = values.view(np.int64)
    return from_numpy(scattered_values, pa.from_numpy_dtype(values.dtype))


@functools.cache
def _build_dictionary(strings: Sequence[str]) -> pa.Array:
    """Return `strings` followed by the empty string, as `_StringChoices.dictionary` requires."""
    return pa.array([*strings, ""])


@functools.cache
def _build_words(min_length: int, max_length: int, count: int = 4_096) -> pa.Array:
    """Return `count` seeded random words, followed by one empty string.

    Each word has `min_length` to `max_length` letters.
    """
    random = np.random.default_rng([min_length, max_length])
    offsets = np.cumsum([0, *random.integers(min_length, max_length + 1, count), 0], dtype=np.int32)
    letters = random.integers(ord("a"), ord("z") + 1, offsets[-1], np.uint8)
    return pa.Array.from_buffers(_TEXT, count + 1, [None, pa.py_buffer(offsets), pa.py_buffer(letters)])


@functools.cache
def _build_card_numbers() -> pa.Array:
    """Return the dictionary of 10,000 fake credit card numbers, followed by the empty string."""
    return _build_dictionary(tuple(f"0000 0000 0000 {number:04}" for number in range(10_000)))


@functools.cache
def _build_channels() -> tuple[pa.Array, pa.Array]:
    """Return the dictionaries of channel names and of their URLs.

    Nine in ten URLs of numbered channels have a `channel_id` parameter.
    """
    names = (*_NAMED_CHANNELS, *(f"channel-{number}" for number in range(_NUMBERED_CHANNEL_COUNT)))
    words = _build_words(3, 5, 3 * len(names)).to_pylist()
    urls = []
    for index in range(len(names)):
        url = f"https://auction.example/{'/'.join(words[3 * index : 3 * index + 3])}/item.htm?query=1"
        if index >= len(_NAMED_CHANNELS) and index % 10:
            url += f"&channel_id={index * 7_919}"
        urls.append(url)
    return _build_dictionary(names), _build_dictionary(tuple(urls))
