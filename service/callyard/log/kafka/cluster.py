"""Questions to the cluster, and changes to it: brokers, topics, end offsets, groups."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.client import ConnectionGroup, CoordinationType
from aiokafka.protocol.admin import DescribeGroupsRequest
from aiokafka.protocol.commit import OffsetCommitRequest, OffsetFetchRequest
from aiokafka.protocol.coordination import FindCoordinatorRequest
from aiokafka.protocol.group import HeartbeatRequest
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.offset import OffsetRequest

from callyard.log.kafka import workarounds
from callyard.log.kafka.connection import Connection
from callyard.log.kafka.faults import CALL_SECONDS, bounded, check, is_passing
from callyard.log.kafka.lines import Broker
from callyard.log.port import Commit, LogError, Place, Topic

T = TypeVar("T")

_SET_ON_THE_TOPIC = 1
_RETRY_SECONDS = 0.05
_NEWEST, _OLDEST = -1, -2


class Cluster:
    def __init__(self, connection: Connection) -> None:
        self._addresses = connection["bootstrap_servers"]
        self._admin = AIOKafkaAdminClient(**connection, client_id="callyard", request_timeout_ms=CALL_SECONDS * 500)
        self._client = workarounds.client_of(self._admin)
        self._coordinators: dict[str, int] = {}
        self._transaction_coordinators: dict[str, Broker] = {}
        self._brokers: dict[int, Broker] = {}
        self._leaders: dict[Place, int] = {}
        self._replicas_seen: int | None = None

    async def connect(self) -> None:
        try:
            async with bounded("connect"):
                await self._admin.start()
                if not self._client.cluster.brokers():  # What a refused OAuth token looks like.
                    raise ConnectionRefusedError
        except LogError:
            await self.close()
            addresses = self._addresses if isinstance(self._addresses, str) else ",".join(self._addresses)
            raise LogError(
                f"Cannot connect to Kafka at {addresses}: start one with `callyard broker`, "
                "or check CALLYARD_BROKERS and the TLS and SASL settings."
            ) from None

    async def close(self) -> None:
        await self._client.close()

    async def retrying(self, doing: str, call: Callable[[], Awaitable[T]], seconds: float = CALL_SECONDS) -> T:
        async with bounded(doing, seconds):
            return await self.persist(call)

    async def persist(self, call: Callable[[], Awaitable[T]]) -> T:
        """Through every passing fault, so the caller must bound it."""
        pause_seconds = 0.001
        while True:
            try:
                return await call()
            except errors.ConcurrentTransactions:  # The last one's markers are being written, which is quick.
                await asyncio.sleep(pause_seconds)
                pause_seconds = min(pause_seconds * 1.5, _RETRY_SECONDS)
            except errors.KafkaError as error:
                if not is_passing(error):
                    raise
                self._coordinators.clear()
                self._transaction_coordinators.clear()
                self._leaders.clear()
                await asyncio.sleep(_RETRY_SECONDS)
                await self._client.force_metadata_update()

    # Brokers

    def by_leader(self, places: Iterable[Place]) -> dict[Broker | None, list[Place]]:
        """As of the last look at their topics. Under None are those that had no leader."""
        led: dict[Broker | None, list[Place]] = {}
        for place in places:
            led.setdefault(self._brokers.get(self._leaders.get(place, -1)), []).append(place)
        return led

    async def leaders_of(self, places: Collection[Place]) -> dict[Broker | None, list[Place]]:
        if None in (led := self.by_leader(places)):
            await self._metadata({place.topic for place in places})
            return self.by_leader(places)
        return led

    async def transaction_coordinator(self, transactional_id: str) -> Broker:
        if broker := self._transaction_coordinators.get(transactional_id):
            return broker
        response = await self._ask_any(FindCoordinatorRequest(transactional_id, CoordinationType.TRANSACTION))
        check(response.error_code, transactional_id)
        broker = self._transaction_coordinators[transactional_id] = Broker(response.host, response.port)
        return broker

    async def _ask_any(self, request: Any) -> Any:
        return await self._client.send(self._client.get_random_node(), request)

    # Topics

    async def _metadata(self, topics: Collection[str]) -> dict[str, list[Any]]:
        response = await self._ask_any(MetadataRequest(list(topics), allow_auto_topic_creation=False))
        self._brokers = {node: Broker(host, port) for node, host, port, _ in response.brokers}
        found = {name: partitions for error_code, name, _, partitions in response.topics if not error_code}
        self._leaders |= {Place(name, number): leader for name in found for _, number, leader, *_ in found[name]}
        for partitions in found.values():
            self._replicas_seen = len(partitions[0][3])
        return found

    async def partition_counts(self, topics: Collection[str]) -> dict[str, int]:
        found = await self.retrying("look up topics", lambda: self._metadata(topics))
        return {name: len(partitions) for name, partitions in found.items()}

    async def describe(self, topics: Collection[str]) -> dict[str, Topic]:
        found = await self.retrying("look up topics", lambda: self._metadata(topics))
        entries = await self._settings(found) if found else {}
        return {
            name: Topic(name, len(partitions), len(partitions[0][3]), {key: value for key, value, *_ in entries[name]})
            for name, partitions in found.items()
        }

    async def _settings(self, topics: Iterable[str]) -> dict[str, list[Any]]:
        async def ask() -> dict[str, list[Any]]:
            [response] = await self._admin.describe_configs(
                [ConfigResource(ConfigResourceType.TOPIC, t) for t in topics]
            )
            for error_code, _, _, name, _ in response.resources:
                check(error_code, name)
            return {name: entries for _, _, _, name, entries in response.resources}

        return await self.retrying("read topic settings", ask)

    async def configure(self, topic: str, settings: Mapping[str, str]) -> None:
        # This request resets whatever it leaves out.
        entries = (await self._settings([topic]))[topic]
        current = {key: value for key, value, _, source, *_ in entries if source == _SET_ON_THE_TOPIC}
        if not settings.items() <= current.items():
            async with bounded(f"change {topic}"):
                resource = ConfigResource(ConfigResourceType.TOPIC, topic, current | dict(settings))
                [response] = await self._admin.alter_configs([resource])
                check(*response.resources[0][:2])

    async def create(self, topics: Sequence[Topic]) -> None:
        if not topics:
            return

        async def ask() -> None:
            response = await self._admin.create_topics([self._new_topic(topic) for topic in topics])
            for name, error_code, message in response.topic_errors:
                if error_code != errors.TopicAlreadyExistsError.errno:
                    check(error_code, f"{name}: {message}")

        await self.retrying("create topics", ask, 30)
        # A broker serves a topic a moment after the controller has made it.
        await self.ends([Place(topic.name, 0) for topic in topics])
        counts = await self.partition_counts([topic.name for topic in topics])
        await self.ends([Place(name, number) for name, count in counts.items() for number in range(count)])

    def _new_topic(self, topic: Topic) -> Any:
        # The deployment's other topics are a better guide than the number of brokers that are up just now.
        usual = self._replicas_seen or min(3, len(self._client.cluster.brokers()))
        replicas = topic.replicas if topic.replicas > 0 else usual
        durability = {"min.insync.replicas": "2" if replicas >= 3 else "1", "unclean.leader.election.enable": "false"}
        return NewTopic(topic.name, topic.partitions, replicas, topic_configs=durability | topic.settings)

    async def ends(self, places: Collection[Place], *, stable: bool = False) -> dict[Place, int]:
        return await self.retrying("read end offsets", lambda: self._offsets(places, _NEWEST, stable))

    async def starts(self, places: Collection[Place]) -> dict[Place, int]:
        return await self.retrying("read first offsets", lambda: self._offsets(places, _OLDEST, False))

    async def _offsets(self, places: Collection[Place], which: int, stable: bool) -> dict[Place, int]:
        offsets = {}
        for led in (await self.leaders_of(places)).values():
            request = OffsetRequest(-1, int(stable), by_topic({place: (place.partition, which) for place in led}))
            for topic, partitions in (await self._client.send(self._leaders.get(led[0], -1), request)).topics:
                for partition, error_code, _, offset, *_ in partitions:
                    check(error_code, topic)
                    offsets[Place(topic, partition)] = offset
        return offsets

    # Groups

    async def _ask_coordinator(self, group: str, request: Any) -> Any:
        coordinator = self._coordinators.get(group)
        if coordinator is None:
            coordinator = await self._client.coordinator_lookup(CoordinationType.GROUP, group)
            self._coordinators[group] = coordinator
        return await self._client.send(coordinator, request, group=ConnectionGroup.COORDINATION)

    async def committed(self, group: str, places: Collection[Place]) -> dict[Place, Commit]:
        async def ask() -> dict[Place, Commit]:
            request = OffsetFetchRequest(group, by_topic({place: place.partition for place in places}))
            response = await self._ask_coordinator(group, request)
            check(response.error_code, group)
            commits = {}
            for topic, partitions in response.topics:
                for partition, offset, metadata, error_code in partitions:
                    check(error_code, topic)
                    if offset >= 0:
                        commits[Place(topic, partition)] = Commit(offset, metadata or "")
            return commits

        return await self.retrying(f"read the offsets of {group}", ask) if places else {}

    async def commit(self, group: str, offsets: Mapping[Place, Commit], generation: tuple[int, str] = (-1, "")) -> None:
        async def ask() -> None:
            entries = by_topic({place: (place.partition, *commit) for place, commit in offsets.items()})
            response = await self._ask_coordinator(group, OffsetCommitRequest(group, *generation, -1, entries))
            for topic, partitions in response.topics:
                for _, error_code in partitions:
                    check(error_code, topic)

        await self.retrying(f"commit the offsets of {group}", ask)

    async def is_current(self, group: str, generation: tuple[int, str]) -> bool:
        async def ask() -> bool:
            error_code = (await self._ask_coordinator(group, HeartbeatRequest(group, *generation))).error_code
            if errors.for_code(error_code).retriable:
                check(error_code)
            return not error_code

        return await self.retrying(f"reach the coordinator of {group}", ask)

    async def member_count(self, group: str) -> int:
        async def ask() -> int:
            error_code, _, _, _, _, members, *_ = (
                await self._ask_coordinator(group, DescribeGroupsRequest([group]))
            ).groups[0]
            check(error_code, group)
            return len(members)

        return await self.retrying(f"describe {group}", ask)


def by_topic(entries: Mapping[Place, T]) -> list[tuple[str, list[T]]]:
    topics: dict[str, list[T]] = {}
    for place, entry in entries.items():
        topics.setdefault(place.topic, []).append(entry)
    return list(topics.items())
