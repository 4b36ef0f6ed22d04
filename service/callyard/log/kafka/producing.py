"""Writing to Kafka, in transactions and outside them, with aiokafka's requests and batches.

Its producer is made for records that trickle in: it queues them for a sender task, retries without end, and commits
after a send that failed. Here the records of a write are all at hand, and go out in a straight line.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

from aiokafka import errors
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.protocol.transaction import AddPartitionsToTxnRequest, EndTxnRequest, InitProducerIdRequest

from callyard.log.kafka.cluster import Cluster, by_topic
from callyard.log.kafka.faults import CALL_SECONDS, bounded, check
from callyard.log.kafka.lines import Broker, Lines
from callyard.log.kafka.parcels import BatchTooLarge, Destinations, Parcel
from callyard.log.port import LogError, Outgoing, Place, Undeliverable
from callyard.waiting import Signal, stop

_TRANSACTION_SECONDS = 10
_REQUEST_BYTES = 8_000_000
_ALL_REPLICAS = -1


class _Delivery:
    """The parcels of one write, until their leaders have them. Each attempt sends those that are still unconfirmed."""

    def __init__(self, sender: "_Sender", records: Sequence[Outgoing], parcels: list[Parcel]) -> None:
        self.parcels = parcels
        self.offsets: dict[Parcel, int] = {}
        self._sender, self._records = sender, records

    async def attempt(self) -> None:
        while load := self._next_load():
            leaders = await self._sender.cluster.leaders_of(load)
            if None in leaders:
                await self._sender.destinations.check(self._records, afresh=True)
            sends = [self._send(leader, [load[place] for place in places]) for leader, places in leaders.items()]
            if len(sends) == 1:
                await sends[0]
            else:
                for error in filter(None, await asyncio.gather(*sends, return_exceptions=True)):
                    raise error

    def _next_load(self) -> dict[Place, Parcel]:
        """A request takes one batch for each partition."""
        load: dict[Place, Parcel] = {}
        size_bytes = 0
        for parcel in self.parcels:
            if parcel not in self.offsets and parcel.place not in load and size_bytes < _REQUEST_BYTES:
                load[parcel.place] = parcel
                size_bytes += len(parcel.data)
        return load

    async def _send(self, leader: Broker | None, parcels: list[Parcel]) -> None:
        sender, sent = self._sender, {parcel.place: parcel for parcel in parcels}
        topics = by_topic({place: (place.partition, parcel.data) for place, parcel in sent.items()})
        request = ProduceRequest(sender.transactional_id, _ALL_REPLICAS, CALL_SECONDS * 1000, topics)
        refusals = {}
        for topic, partitions in (await sender.lines.ask(leader, request)).topics:
            for partition, error_code, offset, *_ in partitions:
                if error_code:
                    refusals[Place(topic, partition)] = error_code
                else:
                    self.offsets[sent[Place(topic, partition)]] = offset
        for place, error_code in refusals.items():
            await self.refuse(sent[place], error_code)

    async def refuse(self, parcel: Parcel, error_code: int) -> None:
        if error_code == errors.UnknownTopicOrPartitionError.errno:
            await self._sender.destinations.check(self._records, afresh=True)
        raise self._sender.destinations.explain(errors.for_code(error_code)(parcel.place.topic), parcel, self._records)


class _Sender:
    transactional_id: str | None = None

    def __init__(self, cluster: Cluster, lines: Lines, destinations: Destinations) -> None:
        self.cluster, self.lines, self.destinations = cluster, lines, destinations


class KafkaWriter(_Sender):
    """After any error it is spent."""

    transactional_id: str

    async def start(self, transactional_id: str) -> None:
        async def ask() -> tuple[int, int]:
            response = await self._ask_coordinator(InitProducerIdRequest(transactional_id, _TRANSACTION_SECONDS * 1000))
            check(response.error_code, transactional_id)
            return response.producer_id, response.producer_epoch

        self.transactional_id = transactional_id
        self._sequences: dict[Place, int] = {}
        try:
            self._producer = await self.cluster.retrying("start a producer", ask)
        except BaseException:
            await self.close()
            raise

    async def commit(self, records: Sequence[Outgoing]) -> int:
        parcels = await self.destinations.pack(records, transactional=True)
        for parcel in parcels:  # Sequence numbers let a broker drop a parcel that it is sent twice.
            sequence = self._sequences.get(parcel.place, 0)
            parcel.seal(*self._producer, sequence)
            self._sequences[parcel.place] = (sequence + len(parcel.records)) % 2**31
        delivery = _Delivery(self, records, parcels)
        async with bounded("write", _TRANSACTION_SECONDS):
            await self.cluster.persist(lambda: self._begin(delivery))
            await self.cluster.persist(delivery.attempt)
            await self.cluster.persist(self._end)
        return delivery.offsets[parcels[-1]] + len(parcels[-1].records) - 1

    async def _begin(self, delivery: _Delivery) -> None:
        parcels = {parcel.place: parcel for parcel in delivery.parcels}
        topics = by_topic({place: place.partition for place in parcels})
        response = await self._ask_coordinator(
            AddPartitionsToTxnRequest(self.transactional_id, *self._producer, topics)
        )
        for topic, partitions in response.errors:
            for partition, error_code in partitions:
                if error_code not in (0, errors.OperationNotAttempted.errno):  # The second: another one is at fault.
                    await delivery.refuse(parcels[Place(topic, partition)], error_code)

    async def _end(self) -> None:
        try:
            response = await self._ask_coordinator(EndTxnRequest(self.transactional_id, *self._producer, True))
        except errors.KafkaConnectionError as error:
            # It may still arrive. Asked twice, the broker could commit half of the next transaction.
            raise LogError("Could not write: the answer to a commit was lost.") from error
        check(response.error_code)

    async def _ask_coordinator(self, request: Any) -> Any:
        return await self.lines.ask(await self.cluster.transaction_coordinator(self.transactional_id), request)

    async def close(self) -> None:
        self.lines.close()


class Publisher(_Sender):
    """Publishes for many callers at once: what gathers during one round trip goes out in the next."""

    def __init__(self, cluster: Cluster, lines: Lines, destinations: Destinations) -> None:
        super().__init__(cluster, lines, destinations)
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
                elif isinstance(error, BatchTooLarge) or (culprits and culprits.isdisjoint(records)):
                    self._waiting.append((records, done))
                else:
                    done.set_exception(error)

    async def _send(self, records: list[Outgoing]) -> Exception | None:
        try:
            parcels = await self.destinations.pack(records, transactional=False)
            for parcel in parcels:
                parcel.seal()
            await self.cluster.retrying("write", _Delivery(self, records, parcels).attempt)
        except Exception as error:
            self.lines.close()  # One of them may still be waiting for an answer.
            return error
        return None

    async def close(self) -> None:
        await stop(self._task)
        self.lines.close()
