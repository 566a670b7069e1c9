"""Kafka topics, through confluent-kafka, which is imported only if a script names the connector."""
