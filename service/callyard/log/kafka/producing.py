"""Writing to Kafka, in transactions and outside them."""

import asyncio
import time
from collections.abc import Awaitable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, TypeVar

from aiokafka import AIOKafkaProducer, errors
from aiokafka.producer.message_accumulator import BatchBuilder
from aiokafka.record.default_records import DefaultRecordBatch

from callyard.log.kafka import workarounds
from callyard.log.kafka.cluster import Cluster
from callyard.log.kafka.connection import Connection
from callyard.log.kafka.faults import CALL_SECONDS, bounded, translate
from callyard.log.port import LogError, Outgoing, Place, Undeliverable, partition_of
from callyard.waiting import Signal, stop

T = TypeVar("T")

_TRANSACTION_SECONDS = 10
_COUNTS_SECONDS = 60
_BATCH_BYTES = 900_000
_COMPRESS_ABOVE_BYTES = 1_040_000  # Only a record that reached us compressed can be this large.
_RECORD_OVERHEAD_BYTES = 30
_MISSING = "is missing or forbidden"


class _BatchTooLarge(LogError):
    """Smaller batches will do."""


@dataclass(slots=True)
class _Parcel:
    place: Place
    records: list[Outgoing] = field(default_factory=list)
    size_bytes: int = 0


class Destinations:
    """What one process has learnt of the topics that it writes to."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._counts: dict[str, int] = {}
        self._counts_expire_at = 0.0
        self._batch_bytes: dict[str, int] = {}

    async def check(self, records: Sequence[Outgoing], *, afresh: bool = False) -> None:
        """aiokafka would retry a missing topic for ever, or have the broker create it."""
        topics: Collection[str] = {record.topic for record in records}
        if time.monotonic() > self._counts_expire_at:  # A tool's topic may have been given more partitions.
            self._counts_expire_at = time.monotonic() + _COUNTS_SECONDS
            self._counts |= await self._cluster.partition_counts(list(self._counts) or topics)
        for pause_seconds in (0, 0.2):  # One broker may not have heard of a new topic yet.
            if not (topics := [topic for topic in topics if afresh or topic not in self._counts]):
                return
            await asyncio.sleep(pause_seconds)
            found = await self._cluster.partition_counts(topics)
            self._counts |= found
            topics = [topic for topic in topics if topic not in found]
        for topic in topics:
            raise self._lost(topic, records)

    def _lost(self, topic: str, records: Sequence[Outgoing]) -> Undeliverable:
        self._counts.pop(topic, None)
        return Undeliverable([record for record in records if record.topic == topic], _MISSING)

    def pack(self, records: Sequence[Outgoing]) -> tuple[Iterator[_Parcel], _Parcel]:
        """The batches, and the one with the last record. Every partition's first batch comes before any second."""
        by_place: dict[tuple[str, int], list[_Parcel]] = {}
        for record in records:
            topic, partition = record.topic, record.partition
            if partition is None:
                partition = partition_of(record.key, self._counts.get(topic, 1))
            size = _size(record)
            parcels = by_place.setdefault((topic, partition), [])
            if not parcels or parcels[-1].size_bytes + size > self._batch_bytes.get(topic, _BATCH_BYTES):
                parcels.append(_Parcel(Place(topic, partition)))
            parcels[-1].records.append(record)
            parcels[-1].size_bytes += size
        return (parcel for row in zip_longest(*by_place.values()) for parcel in row if parcel), parcels[-1]

    def explain(self, error: BaseException, parcel: _Parcel, records: Sequence[Outgoing]) -> BaseException:
        topic = parcel.place.topic
        if not isinstance(error, errors.MessageSizeTooLargeError | errors.RecordListTooLargeError):
            return error
        if len(parcel.records) > 1:
            self._batch_bytes[topic] = min(parcel.size_bytes // 4, self._batch_bytes.get(topic, _BATCH_BYTES))
            return _BatchTooLarge(f"The topic {topic} takes only smaller batches.")
        is_compressed = parcel.size_bytes > _COMPRESS_ABOVE_BYTES  # Then its size says nothing of the others.
        larger = [record for record in records if record.topic == topic and _size(record) >= parcel.size_bytes]
        return Undeliverable(parcel.records if is_compressed else larger, "is too small for the record", too_large=True)


def _size(record: Outgoing) -> int:
    size = _RECORD_OVERHEAD_BYTES + len(record.key or b"") + len(record.value or b"")
    for name, value in record.headers:
        size += 10 + len(name) + len(value or b"")
    return size


class Producer:
    """With a transactional id it is a `Writer`. After any error it is spent."""

    def __init__(self, connection: Connection, destinations: Destinations, transactional_id: str | None) -> None:
        self._destinations = destinations
        self._is_transactional = transactional_id is not None
        self._producer = AIOKafkaProducer(
            **connection,
            client_id="callyard",
            acks="all",
            transactional_id=transactional_id,
            transaction_timeout_ms=_TRANSACTION_SECONDS * 1000,
            request_timeout_ms=CALL_SECONDS * 1000,
            retry_backoff_ms=30,
        )

    async def start(self) -> None:
        try:
            async with bounded("start a producer"):
                await self._producer.start()
        except BaseException:
            await self.close()
            raise

    async def commit(self, records: Sequence[Outgoing]) -> int:
        await self._destinations.check(records)
        try:
            return await self._watch(self._write(records), records)
        except errors.TopicAuthorizationFailedError as error:
            named = error.args[0]
            topic = named if isinstance(named, str) else min(named)
            raise Undeliverable([record for record in records if record.topic == topic], _MISSING) from None
        # aiokafka asserts when a fatal error has changed the transaction's state under it.
        except (errors.KafkaError, errors.IllegalOperation, OSError, AssertionError) as error:
            raise translate(error, "write") from error

    async def _watch(self, writing: Awaitable[T], records: Sequence[Outgoing]) -> T:
        """Bound a write, and look into a slow one: a deleted topic shows itself in no other way."""
        task = asyncio.ensure_future(writing)
        try:
            async with asyncio.timeout(_TRANSACTION_SECONDS):
                while not (await asyncio.wait([task], timeout=1))[0]:
                    await self._destinations.check(records, afresh=True)
            return task.result()
        finally:
            await stop(task)

    async def _write(self, records: Sequence[Outgoing]) -> int:
        producer = self._producer
        parcels, last = self._destinations.pack(records)
        if self._is_transactional:
            await producer.begin_transaction()
        sent: list[tuple[_Parcel, asyncio.Future[Any]]] = []
        try:
            for parcel in parcels:
                topic, partition = parcel.place
                sent.append((parcel, await producer.send_batch(self._build(parcel), topic, partition=partition)))
            # `commit_transaction` does not notice a failed send, so each one is awaited first.
            offset = await self._confirm(sent, last, records)
        except BaseException:
            for _, delivery in sent:
                workarounds.ignore_outcome(delivery)
            raise
        if self._is_transactional:
            await producer.commit_transaction()
        return offset

    async def _confirm(self, sent: list[tuple[_Parcel, Any]], last: _Parcel, records: Sequence[Outgoing]) -> int:
        offset = -1
        for parcel, delivery in sent:
            try:
                first_offset = (await delivery).offset
            except errors.KafkaError as error:
                raise self._destinations.explain(error, parcel, records) from None
            if parcel is last:
                offset = first_offset + len(parcel.records) - 1
        return offset

    def _build(self, parcel: _Parcel) -> Any:
        codec = DefaultRecordBatch.CODEC_ZSTD if parcel.size_bytes > _COMPRESS_ABOVE_BYTES else 0
        batch = BatchBuilder(2**30, codec, is_transactional=self._is_transactional)
        for record in parcel.records:
            batch.append(timestamp=None, key=record.key, value=record.value, headers=list(record.headers))
        batch.close()
        return batch

    async def close(self) -> None:
        await workarounds.abandon(self._producer)


class Publisher:
    """Publishes for many callers at once: what gathers during one round trip goes out in the next."""

    def __init__(self, connection: Connection, destinations: Destinations) -> None:
        self._connection, self._destinations = connection, destinations
        self._producer: Producer | None = None
        self._waiting: list[tuple[Sequence[Outgoing], asyncio.Future[None]]] = []
        self._arrived = Signal()
        self._task: asyncio.Task[None] | None = None

    async def publish(self, records: Sequence[Outgoing]) -> None:
        if records:
            self._task = self._task or asyncio.create_task(self._run())
            done = asyncio.get_running_loop().create_future()
            self._waiting.append((records, done))
            self._arrived.notify()
            await done

    async def _run(self) -> None:
        while True:
            await self._arrived.until(lambda: self._waiting)
            callers, self._waiting = self._waiting, []
            error = await self._send([record for records, _ in callers for record in records])
            culprits = set(error.records) if isinstance(error, Undeliverable) else None
            for records, done in callers:
                if done.done():
                    continue
                if error is None:
                    done.set_result(None)
                elif isinstance(error, _BatchTooLarge) or (culprits and culprits.isdisjoint(records)):
                    self._waiting.append((records, done))
                else:
                    done.set_exception(error)

    async def _send(self, records: list[Outgoing]) -> Exception | None:
        try:
            if self._producer is None:
                self._producer = Producer(self._connection, self._destinations, None)
                await self._producer.start()
            await self._producer.commit(records)
        except Exception as error:
            await self._drop_producer()
            return error
        return None

    async def _drop_producer(self) -> None:
        if producer := self._producer:
            self._producer = None
            await producer.close()

    async def close(self) -> None:
        await stop(self._task)
        await self._drop_producer()
