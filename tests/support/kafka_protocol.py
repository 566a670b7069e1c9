"""The primitive types and record batches of Kafka's wire protocol (https://kafka.apache.org/protocol)."""

import struct
from dataclasses import dataclass

BATCH_HEADER = "qiibIhiqqqhii"
TRANSACTIONAL_FLAG = 0x10
CONTROL_FLAG = 0x20


def pack_fields(layout, *values):
    return struct.pack(">" + layout, *values)


def encode_unsigned_varint(number):
    output = bytearray()
    while number > 127:
        output.append(number & 127 | 128)
        number >>= 7
    return bytes([*output, number])


def encode_varint(number):
    return encode_unsigned_varint((number << 1) ^ (number >> 63))


def encode_string(text, is_compact=False):
    data = b"" if text is None else text.encode()
    length = -1 if text is None else len(data)
    return (encode_unsigned_varint(length + 1) if is_compact else pack_fields("h", length)) + data


def encode_array(items, is_compact=False):
    return (
        encode_unsigned_varint(len(items) + 1) if is_compact else pack_fields("i", len(items))
    ) + b"".join(items)


def encode_bytes(data):
    return encode_varint(-1) if data is None else encode_varint(len(data)) + data


@dataclass
class KafkaRecord:
    offset: int
    value: bytes | None
    key: bytes | None = None
    timestamp: int = 1_000
    producer_id: int = -1
    is_control: bool = False

    def encode_batch(self):
        """Return a version 2 batch of this one record. librdkafka does not check its CRC by default."""
        body = b"\0\0\0" + encode_bytes(self.key) + encode_bytes(self.value) + b"\0"
        attributes = TRANSACTIONAL_FLAG if self.producer_id >= 0 else 0
        if self.is_control:
            attributes |= CONTROL_FLAG
        header = (0, 2, 0, attributes, 0, self.timestamp, self.timestamp, self.producer_id, 0, 0, 1)
        batch = pack_fields(BATCH_HEADER[2:], *header) + encode_varint(len(body)) + body
        return pack_fields(BATCH_HEADER[:2], self.offset, len(batch)) + batch


class WireReader:
    """Decodes the fields of a request in order."""

    def __init__(self, data):
        self.data = data
        self.offset = 0

    def read(self, layout):
        values = struct.unpack(">" + layout, self.read_bytes(struct.calcsize(">" + layout)))
        return values[0] if len(values) == 1 else values

    def read_bytes(self, length):
        if length < 0:
            return None
        self.offset += length
        return self.data[self.offset - length : self.offset]

    def read_unsigned_varint(self):
        number = shift = 0
        while (byte := self.read("B")) > 127:
            number |= (byte & 127) << shift
            shift += 7
        return number | byte << shift

    def read_varint(self):
        number = self.read_unsigned_varint()
        return (number >> 1) ^ -(number & 1)

    def read_string(self, is_compact=False):
        data = self.read_bytes(self.read_unsigned_varint() - 1 if is_compact else self.read("h"))
        return None if data is None else data.decode()

    def read_record_batch(self):
        """Return the key and value of each record of an uncompressed batch."""
        *_, record_count = self.read(BATCH_HEADER)
        pairs = []
        for _ in range(record_count):
            record = WireReader(self.read_bytes(self.read_varint()))
            record.read("b")  # attributes
            record.read_varint()  # timestamp delta
            record.read_varint()  # offset delta
            pairs.append((record.read_bytes(record.read_varint()), record.read_bytes(record.read_varint())))
        return pairs
