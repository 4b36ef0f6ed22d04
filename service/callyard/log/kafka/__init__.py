"""The log on Apache Kafka."""

from callyard.log.kafka.log import KafkaLog

__all__ = ["KafkaLog"]
