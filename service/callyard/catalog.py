"""The catalog topic: listing tools in it, and keeping a copy of it up to date."""

from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

import structlog

from callyard.correlator.offer import Broken, Listing
from callyard.correlator.schema import BadSchema
from callyard.errors import CallyardError
from callyard.log.layout import create_tool_topics
from callyard.log.port import Batch, Log, Outgoing, Place, Record
from callyard.log.reading import follow, places_of, scan
from callyard.records.base import BadRecord
from callyard.records.jsontext import BadJson, dumps, loads
from callyard.records.tools import CatalogEntry
from callyard.settings import Settings

logger = structlog.get_logger()


class CatalogCopy:
    def __init__(self, log: Log, settings: Settings) -> None:
        self.listings: dict[str, Listing | Broken] = {}
        self._log = log
        self._place = Place(settings.topics.catalog, 0)
        self._position = 0

    async def catch_up(self) -> None:
        """Afterwards the copy holds everything that was listed before the call."""
        async for record in scan(self._log, await self._log.ends([self._place]), {self._place: self._position}):
            self._take(record)

    async def follow(self) -> NoReturn:
        async def take(batches: list[Batch]) -> None:
            for record in batches[0].records:
                self._take(record)

        await follow(self._log, lambda: {self._place: self._position}, take)

    def _take(self, record: Record) -> None:
        if record.offset < self._position:  # `catch_up` and `follow` may both bring a record.
            return
        self._position = record.offset + 1
        name = (record.key or b"").decode(errors="replace").strip().strip('"')  # A JSON serialiser quotes keys too.
        if not record.value:
            self.listings.pop(name, None)
            return
        try:
            entry = CatalogEntry.parse(record.value)
            if entry.name != name:
                raise BadRecord("name: differs from the record's key")
            self.listings[name] = Listing(entry)
        except (BadRecord, BadSchema) as error:
            reason = f"parameters: {error}" if isinstance(error, BadSchema) else str(error)
            logger.warning("broken catalog entry", tool=name, reason=reason)
            self.listings[name] = Broken(reason)


async def read_catalog(log: Log, settings: Settings) -> dict[str, Listing | Broken]:
    await places_of(log, settings.topics.catalog)
    copy = CatalogCopy(log, settings)
    await copy.catch_up()
    return copy.listings


def read_entries(path: str) -> list[CatalogEntry]:
    """From a JSON file that holds one entry, or an array of them."""
    try:
        written = loads(Path(path).read_bytes())
        bodies = written if isinstance(written, list) else [written]
        if not all(isinstance(body, dict) for body in bodies):
            raise BadRecord("an entry must be a JSON object")
        return [CatalogEntry.of(body) for body in bodies]
    except OSError as error:
        raise CallyardError(f"Cannot read {path} ({error.strerror}): check the path.") from None
    except (BadJson, BadRecord) as error:
        raise CallyardError(f"{path}: {error}.") from None


async def register(log: Log, settings: Settings, entries: Iterable[CatalogEntry]) -> dict[str, str]:
    """Create the tools' topics, then list the tools. Returns what became of each."""
    entries = list(entries)
    for entry in entries:
        try:
            Listing(entry)
        except BadSchema as error:
            raise CallyardError(f"Tool {entry.name}: parameters: {error}.") from None
    await create_tool_topics(log, settings, [entry.name for entry in entries])
    listings = await read_catalog(log, settings)
    outcomes = {entry.name: _outcome(entry, listings.get(entry.name)) for entry in entries}
    await log.publish([_record(settings, entry) for entry in entries if outcomes[entry.name] == "listed"])
    return outcomes


def _outcome(entry: CatalogEntry, current: Listing | Broken | None) -> str:
    if not isinstance(current, Listing):
        return "listed"
    if current.entry.version > entry.version:
        return f"left at version {current.entry.version}"
    if current.entry.retired and current.entry.version == entry.version:
        return "left retired; a higher version brings it back"
    return "unchanged" if current.entry == entry else "listed"


async def retire(log: Log, settings: Settings, name: str) -> None:
    listing = (await read_catalog(log, settings)).get(name)
    if not isinstance(listing, Listing):
        raise CallyardError(f"The catalog has no usable entry for {name}: see `callyard tools`.")
    await log.publish([_record(settings, listing.entry.model_copy(update={"retired": True}))])


def _record(settings: Settings, entry: CatalogEntry) -> Outgoing:
    return Outgoing(settings.topics.catalog, entry.name.encode(), dumps(entry.model_dump(exclude_none=True)))
