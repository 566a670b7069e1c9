"""The offsets of a topic, as a checkpoint stores them."""

from fedopt.connectors.kafka.cursor import TopicCursor, TopicIdentity


def test_restarted_partition_forgets_the_offsets_that_an_earlier_run_delivered():
    cursor = TopicCursor(
        TopicIdentity("events", "cluster", None),
        offsets=[3, 4],
        checksums={0: (2, 111), 1: (3, 222)},
        delivered_before={1_000: [8, 9]},
    )
    cursor.restart_partition(0, 0)
    position = cursor.to_position()
    assert position["offsets"] == [0, 4]
    assert position["delivered_before"] == [[1_000, 0, 9]]
