"""What is going on, read from the journal and from `events`."""

import asyncio
from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel

from callyard.catalog import read_catalog
from callyard.correlator.conversation import Conversation
from callyard.correlator.journal import replay
from callyard.correlator.offer import Listing
from callyard.log.port import Commit, Log, Place
from callyard.log.reading import read_journal, scan
from callyard.records.events import Event
from callyard.records.jsontext import Json, loads
from callyard.settings import Settings


class OpenCall(BaseModel):
    request_id: str
    tool_call_id: str
    name: str
    arguments: Json
    metadata: Json
    stage: Literal["approval", "published", "backoff"]
    attempt: int
    since: datetime
    until: datetime


class OpenConversation(BaseModel):
    request_id: str
    model: str
    started_at: datetime
    rounds: int
    calls: list[OpenCall]
    """With none, it waits for the model."""


async def open_conversations(log: Log, journals: list[Place], only: str | None) -> list[OpenConversation]:
    found = []
    for snapshot, _ in await asyncio.gather(*(read_journal(log, place) for place in journals)):
        found += [_describe(replay(pieces)) for id, pieces in snapshot.conversations() if only in (None, id)]
    return sorted(found, key=lambda conversation: conversation.started_at)


def _describe(conversation: Conversation) -> OpenConversation:
    started = conversation.started
    calls = [
        OpenCall(
            request_id=started.request_id,
            tool_call_id=call.id,
            name=call.name,
            arguments=loads(call.arguments.encode()),
            metadata=loads(started.metadata.encode()),
            stage=route.stage,
            attempt=route.attempt,
            since=datetime.fromtimestamp(route.since, UTC),
            until=datetime.fromtimestamp(min(route.due, conversation.deadline), UTC),
        )
        for call in conversation.calls.values()
        if (route := conversation.routes.get(call.id))
    ]
    started_at = datetime.fromtimestamp(started.at, UTC)
    return OpenConversation(
        request_id=started.request_id,
        model=started.model,
        started_at=started_at,
        rounds=conversation.rounds,
        calls=calls,
    )


async def events_of(log: Log, place: Place, request_id: str) -> list[Event]:
    key = request_id.encode()
    events = [Event.parse(record.value) async for record in scan(log, await log.ends([place])) if record.key == key]
    return [event for event in events if event.type != "text_delta"]


async def tool_reports(log: Log, settings: Settings) -> list[Json]:
    """Each catalog entry, with the number of its executors and the offsets that they have yet to commit."""
    listings = await read_catalog(log, settings)
    usable = {name: listing.entry for name, listing in listings.items() if isinstance(listing, Listing)}
    counts = await log.partition_counts([settings.topics.tool(name) for name in usable]) if usable else {}
    reports = []
    for name, listing in sorted(listings.items()):
        report: Json = {"name": name, "broken": getattr(listing, "reason", None), "executors": 0, "lag": 0}
        if entry := usable.get(name):
            report |= entry.model_dump()
            if entry.at_most_once is None:
                report["at_most_once"] = entry.requires_approval
        if count := counts.get(topic := settings.topics.tool(name)):
            ends = await log.ends([Place(topic, partition) for partition in range(count)])
            committed = await log.committed(topic, ends)
            report["lag"] = sum(end - committed.get(place, Commit(0)).offset for place, end in ends.items())
            report["executors"] = await log.member_count(topic)
        reports.append(report)
    return reports
