"""Serving one tool: many calls at once inside a partition, and no offset committed past unfinished work."""

import asyncio
from contextlib import suppress
from typing import NoReturn

import structlog

from callyard.executor.commits import Commits
from callyard.executor.ledger import MOST_UNFINISHED, Ledger, Unfinished
from callyard.executor.running import result_of, run_call, too_large
from callyard.executor.share import Share
from callyard.executor.toolbox import ServedTool
from callyard.log.dead_letters import cut_short, dead_letter, origin_of
from callyard.log.port import Batch, Commit, LogError, Member, Outgoing, Place, Record, Undeliverable, header
from callyard.log.reading import IDLE_POLL_SECONDS
from callyard.records.base import BadRecord
from callyard.records.tools import ToolCall
from callyard.runtime import Runtime
from callyard.telemetry.observer import TRACE_HEADER
from callyard.waiting import Signal, Tasks

_REVOKE_SECONDS = 3
_RETRY_SECONDS = 0.5

logger = structlog.get_logger()


class ToolServer:
    def __init__(self, runtime: Runtime, tool: ServedTool, tasks: Tasks) -> None:
        self.topic = runtime.settings.topics.tool(tool.entry.name)
        self.owned: dict[int, Share] = {}
        """Empty during a rebalance."""
        self.is_assigned = False
        self.member: Member
        self._runtime, self._tool, self._tasks = runtime, tool, tasks
        self._shares: dict[int, Share] = {}  # Also those that were lost while they had calls running.
        self._busy = 0
        self._epoch = 0
        self._is_stopping = False
        self._revoking = asyncio.Lock()
        self._changed = Signal()
        self._loops: list[asyncio.Task[None]] = []

    @property
    def in_flight(self) -> int:
        return sum(len(share.started) for share in self._shares.values())

    async def start(self) -> None:
        self.member = await self._runtime.log.join(self.topic, self.topic, self)
        self._commits = Commits(self.member, lambda: list(self.owned.values()), self._changed)
        self._loops = [self._tasks.spawn(self._read()), self._tasks.spawn(self._commits.run())]

    async def leave(self) -> None:
        """Calls that have started go on, and are reported to whoever takes their partitions."""
        self._is_stopping = True
        await self.revoked()
        for loop in self._loops:
            loop.cancel()
        await self.member.close()

    # The group

    async def revoked(self) -> None:
        self._epoch += 1
        # The lock keeps a stopping executor from rejoining, and then committing an old ledger as a new member.
        async with self._revoking:
            if self.is_assigned:
                await self._put_down()

    async def _put_down(self) -> None:
        shares, self.owned, self.is_assigned = list(self.owned.values()), {}, False
        self._changed.notify()
        for share in shares:
            # Reports start now, because a rebalance can take seconds, and calls that finish in it must not run again.
            if holder := share.put_down():
                share.errands.append(self._tasks.spawn(share.report(holder)))
        with suppress(LogError, TimeoutError):
            async with asyncio.timeout(_REVOKE_SECONDS):
                await self._commits.commit(lambda: shares)
        for share, offset, _ in self._commits.take_unconfirmed():  # Never run here. The group's last commit decides.
            share.drop([offset])
            share.ledger.unfinished[offset] = Unfinished()

    async def assigned(self, partitions: list[int]) -> None:
        if not self._is_stopping:
            self._shares = {n: share for n, share in self._shares.items() if n in partitions or share.started}
            self._tasks.spawn(self._take_up(partitions, self._epoch))

    async def _take_up(self, partitions: list[int], epoch: int) -> None:
        places = [Place(self.topic, number) for number in partitions]
        ends = None
        while ends is None and epoch == self._epoch:
            try:
                committed = await self._runtime.log.committed(self.topic, places)
                ends = await self._runtime.log.ends(places)
            except LogError:
                await asyncio.sleep(_RETRY_SECONDS)
        if ends is None or epoch != self._epoch:
            return
        for place in places:
            share = self._shares.setdefault(place.partition, Share(self._runtime, place))
            share.take_up(Ledger.of(committed.get(place, Commit(0))))
            if share.ledger.read_to > ends[place]:
                share = self._start_afresh(place)
                self.member.rewind(place)  # The group's commit may be of the old topic too.
            share.errands += [self._tasks.spawn(share.watch(holder, self._changed)) for holder in share.ledger.holders]
            self.owned[place.partition] = share
        self._commits.known, self.is_assigned = committed, True
        logger.info("partitions assigned", tool=self._tool.entry.name, owned=partitions)
        self._changed.notify()

    def _start_afresh(self, place: Place) -> Share:
        """The topic has been made again, and reuses offsets that the ledger knows as finished."""
        share = self._shares[place.partition] = self.owned[place.partition] = Share(self._runtime, place)
        return share

    # Calls

    async def _read(self) -> NoReturn:
        while True:
            try:
                batches = await self.member.poll(IDLE_POLL_SECONDS)
            except LogError as error:
                logger.warning("cannot read; trying again", topic=self.topic, cause=str(error))
                await asyncio.sleep(1)
            else:
                await self._take(batches)

    async def _take(self, batches: list[Batch]) -> None:
        """A rebalance voids what is in hand: the member then reads again from the group's commits."""
        epoch = self._epoch
        while batches and not self.is_assigned and epoch == self._epoch:
            await self._changed.wait()
        for place, records, next_offset in batches:
            if epoch != self._epoch or (share := self.owned.get(place.partition)) is None:
                return
            if (records[0].offset if records else next_offset) < share.position:
                share = self._start_afresh(place)
            ledger = share.ledger
            for record in records:
                if record.offset >= ledger.read_to:
                    while epoch == self._epoch and (self._is_full or len(ledger.unfinished) >= MOST_UNFINISHED):
                        await self._changed.wait()
                    if epoch != self._epoch:
                        return
                    ledger.unfinished[record.offset], ledger.read_to = Unfinished(), record.offset + 1
                    self._start(share, record)
                elif record.offset in ledger.unfinished and record.offset not in share.tasks:
                    share.tasks[record.offset] = self._tasks.spawn(self._inherit(share, record))
            share.read_to(next_offset)
        self._changed.notify()

    @property
    def _is_full(self) -> bool:
        return self._busy >= self._runtime.settings.tool_concurrency

    async def _inherit(self, share: Share, record: Record) -> None:
        """A call that an earlier owner had read. It may still be running there."""
        offset = record.offset
        await share.released.until(lambda: (call := share.ledger.unfinished.get(offset)) is None or not call.holder)
        if offset not in share.ledger.unfinished:
            del share.tasks[offset]
            return
        await self._changed.until(lambda: not self._is_full)
        self._start(share, record)

    def _start(self, share: Share, record: Record) -> None:
        self._busy += 1
        task = share.tasks[record.offset] = self._tasks.spawn(self._serve(share, record))
        task.add_done_callback(self._free_slot)

    def _free_slot(self, _: object) -> None:
        self._busy -= 1
        self._changed.notify()

    async def _serve(self, share: Share, record: Record) -> None:
        topics, offset = self._runtime.settings.topics, record.offset
        share.started.add(offset)
        try:
            call = ToolCall.parse(record.value)
        except BadRecord as error:
            self._runtime.observer.fault("dead_letter", origin=origin_of(record))
            await self._publish(dead_letter(topics, record, origin_of(record), str(error)), None)
        else:
            structlog.contextvars.bind_contextvars(
                request_id=call.request_id, tool_call_id=call.tool_call_id, tool=self._tool.entry.name
            )
            result = await self._answer(share, record, call)
            await self._publish(Outgoing(topics.tool_results, call.request_id.encode(), result), call)
        share.ledger.unfinished.pop(offset, None)
        share.started.discard(offset)
        del share.tasks[offset]

    async def _answer(self, share: Share, record: Record, call: ToolCall) -> bytes:
        if share.ledger.unfinished[record.offset].is_claimed:
            said = "The executor stopped while this call was in its hands."
            return result_of(call, said, is_error=True, retry=False, outcome_unknown=True)
        if call.at_most_once and not self._is_overdue(call):
            await self._commits.claim(share, record.offset)
        if self._is_overdue(call):
            return result_of(call, "The call's deadline passed before it could start.", is_error=True, retry=False)
        return await run_call(self._runtime, self._tool, call, header(record, TRACE_HEADER))

    def _is_overdue(self, call: ToolCall) -> bool:
        return call.deadline is not None and call.deadline.timestamp() < self._runtime.clock()

    async def _publish(self, record: Outgoing, call: ToolCall | None) -> None:
        """Until the record is safe, for only then may the offset move."""
        while True:
            try:
                return await self._runtime.log.publish([record])
            except LogError as error:
                self._runtime.observer.fault("publish_failed", cause=str(error))
                if isinstance(error, Undeliverable) and error.too_large:
                    size = len(record.value or b"")
                    record = Outgoing(record.topic, record.key, too_large(call, size)) if call else cut_short(record)
                await asyncio.sleep(_RETRY_SECONDS)
