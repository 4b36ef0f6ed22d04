"""Connections to brokers, for one reader or one writer."""

from typing import Any, NamedTuple

from aiokafka import errors
from aiokafka.conn import AIOKafkaConnection

from callyard.log.kafka.connection import Connection
from callyard.log.kafka.faults import CALL_SECONDS

_IDLE_SECONDS = 240  # Load balancers drop a quiet connection without a word.


class Broker(NamedTuple):
    host: str
    port: int


class Lines:
    """A broker answers a connection's requests in turn, so nobody who shared a line with a fetch could be quick."""

    def __init__(self, connection: Connection) -> None:
        self._options = {name: value for name, value in connection.items() if name != "bootstrap_servers"}
        self._lines: dict[Broker, Any] = {}

    async def ask(self, broker: Broker | None, request: Any) -> Any:
        """One request at a time for each broker. Every fault is raised as one of aiokafka's that may pass."""
        if broker is None:
            raise errors.LeaderNotAvailableError
        line = self._lines.get(broker)
        try:
            if line is None or not line.connected():
                line = self._lines[broker] = self._new_line(broker)
                await line.connect()
            return await line.send(request)
        except OSError as error:
            self._lines.pop(broker).close()
            raise errors.KafkaConnectionError(f"{broker.host}:{broker.port}: {error!r}") from error

    def _new_line(self, broker: Broker) -> Any:
        timeouts = {"request_timeout_ms": CALL_SECONDS * 1000, "max_idle_ms": _IDLE_SECONDS * 1000}
        return AIOKafkaConnection(*broker, client_id="callyard", **timeouts, **self._options)

    def close(self) -> None:
        for line in self._lines.values():
            line.close()
