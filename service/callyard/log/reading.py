"""Ways of reading that are the same on any log."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import NoReturn

import structlog

from callyard.correlator.journal import Snapshot
from callyard.log.port import Batch, Log, LogError, Place, Reader, Record

_STALL_SECONDS = 30  # Longer than a dead writer's open transaction can hold a reader up.
_POLL_SECONDS = 0.05
IDLE_POLL_SECONDS = 30

logger = structlog.get_logger()


@asynccontextmanager
async def reading(log: Log, positions: Mapping[Place, int]) -> AsyncGenerator[Reader]:
    reader = await log.reader(positions)
    try:
        yield reader
    finally:
        await reader.close()


async def scan(
    log: Log, ends: Mapping[Place, int], starts: Mapping[Place, int] | None = None
) -> AsyncGenerator[Record]:
    """Every committed record before `ends`, from `starts` or else from the beginning."""
    positions = {place: (starts or {}).get(place, 0) for place in ends}
    unfinished = {place: position for place, position in positions.items() if position < ends[place]}
    if not unfinished:
        return
    async with reading(log, unfinished) as reader:
        empty_polls = 0
        while unfinished:
            batches = await reader.poll(_POLL_SECONDS)
            empty_polls = 0 if batches else empty_polls + 1
            if empty_polls * _POLL_SECONDS > _STALL_SECONDS:
                raise LogError(f"Reading {next(iter(unfinished)).topic} has stalled: check the brokers.")
            for place, records, next_offset in batches:
                end = ends[place]
                for record in records:
                    if record.offset < end:
                        yield record
                if next_offset >= end:
                    unfinished.pop(place, None)


async def latest(log: Log, place: Place, key: bytes, *, stable: bool = False) -> Record | None:
    """The newest record with this key. It looks backwards in growing steps, so a recent one is found quickly."""
    end, step = (await log.ends([place], stable=stable))[place], 1_000
    while end > 0:
        start = max(0, end - step)
        async with aclosing(scan(log, {place: end}, {place: start})) as records:
            if found := [record async for record in records if record.key == key]:
                return found[-1]
        end, step = start, step * 8
    return None


async def read_journal(log: Log, place: Place, start: int = 0) -> tuple[Snapshot, int]:
    """What the journal holds from `start`, and where it ends."""
    snapshot, ends = Snapshot(), await log.ends([place])
    async with aclosing(scan(log, ends, {place: start})) as records:
        async for record in records:
            snapshot.add(record.key, record.value)
    return snapshot, ends[place]


async def follow(
    log: Log, positions: Callable[[], Mapping[Place, int]], take: Callable[[list[Batch]], Awaitable[None]]
) -> NoReturn:
    """Hand over each poll's batches, for ever. After a fault, start again from the positions of that moment."""
    while True:
        try:
            async with reading(log, positions()) as reader:
                while True:
                    if batches := await reader.poll(IDLE_POLL_SECONDS):
                        await take(batches)
        except LogError as error:
            logger.warning("cannot read; trying again", cause=str(error))
            await asyncio.sleep(1)


async def places_of(log: Log, topic: str) -> list[Place]:
    count = (await log.partition_counts([topic])).get(topic)
    if count is None:
        raise missing_topic(topic)
    return [Place(topic, partition) for partition in range(count)]


def missing_topic(topic: str) -> LogError:
    remedy = "create it" if ".results." in topic else "run `callyard topics create`"
    return LogError(f"The topic {topic} is missing, or this user may not see it: {remedy}.")
