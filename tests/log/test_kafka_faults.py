"""What Kafka's readers and writers do when an answer is lost, a broker forgets them, or a size is too large."""

import asyncio

import pytest
from aiokafka import AIOKafkaProducer
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.protocol.transaction import AddPartitionsToTxnRequest, EndTxnRequest
from aiokafka.record.default_records import DefaultRecordBatch

from callyard import CallyardError, Settings
from callyard.local_kafka import LocalKafka
from callyard.log.kafka import KafkaLog
from callyard.log.kafka.lines import AnswerLost, Lines
from callyard.log.layout import create_topics
from callyard.log.port import NOT_INFLATED, LogError, Outgoing, Place, Topic
from callyard.log.reading import reading, scan
from tests.rig.waiting import until
from tests.rig.yard import on_kafka

pytestmark = on_kafka


@pytest.fixture
async def places(log, prefix):
    await log.create([Topic(prefix, 3)])
    return [Place(prefix, partition) for partition in range(3)]


@pytest.fixture
def lose_first_answer(monkeypatch):
    def lose_first_answer(kind):
        asked, ask = [], Lines.ask

        async def ask_and_lose(lines, broker, request):
            response = await ask(lines, broker, request)
            if isinstance(request, kind):
                asked.append(request)
                if len(asked) == 1:
                    lines.close()
                    raise AnswerLost
            return response

        monkeypatch.setattr(Lines, "ask", ask_and_lose)
        return asked

    return lose_first_answer


def to(place, value):
    return Outgoing(place.topic, None, value, partition=place.partition)


async def values(log, places):
    return sorted([record.value async for record in scan(log, await log.ends(places))])


@pytest.mark.parametrize("kind", [AddPartitionsToTxnRequest, ProduceRequest])
async def test_a_request_that_is_sent_again_writes_nothing_twice(log, places, prefix, lose_first_answer, kind):
    writer, asked = await log.writer(prefix), lose_first_answer(kind)
    assert await writer.commit([to(places[0], b"a"), to(places[1], b"b"), to(places[1], b"c")]) == 1
    assert len(asked) >= 2
    await writer.commit([to(places[1], b"d")])
    await writer.close()
    assert await values(log, places) == [b"a", b"b", b"c", b"d"]


async def test_a_commit_whose_answer_is_lost_is_not_sent_again(log, places, prefix, lose_first_answer):
    writer, asked = await log.writer(prefix), lose_first_answer(EndTxnRequest)
    with pytest.raises(LogError, match="answer to a commit was lost"):
        await writer.commit([to(places[0], b"a")])
    assert (len(asked), await values(log, places)) == (1, [b"a"])


async def test_a_write_larger_than_a_request_arrives_whole_and_in_order(log, places, prefix):
    records = [to(places[n % 3], b"%02d" % n * 250_000) for n in range(60)]
    writer = await log.writer(prefix)
    assert await writer.commit(records) == 19
    await writer.close()
    found = [record.value async for record in scan(log, await log.ends(places[2:]))]
    assert found == [record.value for record in records[2::3]]


@pytest.mark.parametrize("fault", ["session dropped", "session out of step", "line cut"])
async def test_a_reader_goes_on_where_it_was(log, places, fault):
    found = []

    async def has_found(count):
        found.extend(record.value for batch in await reader.poll(0.05) for record in batch.records)
        return len(found) >= count

    async with reading(log, dict.fromkeys(places, 0)) as reader:
        for number in range(6):
            await log.publish([to(places[number % 3], b"%d" % number)])
            await until(lambda: has_found(number + 1))  # noqa: B023
            [session] = reader._sessions.values()
            session._id ^= fault == "session dropped"
            session._epoch += 7 * (fault == "session out of step")
            if fault == "line cut":
                reader._lines.close()
    assert found == [b"0", b"1", b"2", b"3", b"4", b"5"]


async def test_compressed_batches_are_inflated_a_few_at_a_time(log, places):
    for number in range(12):
        await log.publish([to(places[0], b"%02d" % number * 1_000_000)])
    sizes = []
    async with reading(log, {places[0]: 0}) as reader:
        while sum(sizes) < 12:
            sizes += [len(batch.records) for batch in await reader.poll(1)]
    assert sizes == [2] * 6


async def test_a_replica_count_that_cannot_hold_is_refused(log, prefix):
    settings = Settings(topic_prefix=prefix)
    with pytest.raises(CallyardError, match="too few brokers"):
        await create_topics(log, settings, 1, replicas=3)
    await create_topics(log, settings, 1, replicas=1)
    with pytest.raises(CallyardError, match="replica count is already 1"):
        await create_topics(log, settings, replicas=3)


async def test_a_batch_of_many_records_that_inflates_too_far_is_passed_as_one(log, places, brokers, monkeypatch):
    monkeypatch.setattr("callyard.log.kafka.inflating.MAX_BATCH_BYTES", 100_000)
    async with AIOKafkaProducer(bootstrap_servers=brokers, compression_type="zstd", max_batch_size=2**20) as producer:
        batch = producer.create_batch()
        for _ in range(20):
            batch.append(timestamp=None, key=None, value=b"x" * 10_000)
        await (await producer.send_batch(batch, places[0].topic, partition=0))
    await log.publish([to(places[0], b"after")])
    stand_in, after = [record async for record in scan(log, await log.ends(places))]
    assert (stand_in.headers[0][0], len(list(DefaultRecordBatch(stand_in.value)))) == (NOT_INFLATED, 20)
    assert (after.offset, after.value) == (20, b"after")


async def test_a_record_that_kafka_will_never_take_is_refused_with_its_code(log, prefix):
    await log.create([Topic(prefix, 1, settings={"cleanup.policy": "compact"})])
    with pytest.raises(LogError, match="with code 87"):
        await log.publish([Outgoing(prefix, None, b"no key")])


async def test_a_timeout_names_the_fault_that_would_not_pass(log):
    async def never():
        raise AnswerLost("hung up")

    with pytest.raises(LogError, match=r"no answer in time, after .*hung up"):
        await log.retrying("ask", never, 0.2)


async def test_a_broker_that_goes_silent_is_looked_up_again(log, places, prefix):
    await log.retrying("ask", lambda: log.transaction_coordinator(prefix), 60)
    assert None not in await log.leaders_of(places)
    with pytest.raises(LogError):
        await log.retrying("ask", asyncio.Event().wait, 0.01)
    assert (list(log.by_leader(places)), log._transaction_coordinators) == ([None], {})


async def test_a_reader_that_is_sent_to_a_follower_moves_to_the_leader(log, tmp_path):
    place = Place("replicated", 0)
    with LocalKafka(tmp_path, nodes=2) as kafka:
        async with KafkaLog({"bootstrap_servers": kafka.address.split(",")}) as log:
            await until(lambda: _has_brokers(log, 2))
            await log.create([Topic(place.topic, 1, 2)])
            await log.publish([to(place, b"a")])
            leaders = await log.leaders_of([place])
            log._leaders[place] ^= 1
            async with reading(log, {place: 0}) as reader:
                assert reader._places != leaders
                await until(lambda: reader.poll(0.05))
                assert reader._places == leaders


async def _has_brokers(log, count):
    await log.partition_counts(["any"])
    return len(log._brokers) == count
