"""One partition of a tool's topic, as one executor sees it across rebalances."""

import asyncio
from itertools import count

from callyard.executor import handover
from callyard.executor.ledger import Holder, Ledger
from callyard.log.port import Place
from callyard.runtime import Runtime
from callyard.waiting import Signal


class Share:
    def __init__(self, runtime: Runtime, place: Place) -> None:
        self.place = place
        self.ledger = Ledger()
        self.tasks: dict[int, asyncio.Task[None]] = {}
        """By offset, every call that this executor has in hand."""
        self.started: set[int] = set()
        """Those that it will see through, whoever owns the partition."""
        self.released = Signal()
        """A former owner has finished some calls, or has fallen silent."""
        self.errands: list[asyncio.Task[None]] = []
        """Watching former owners or, once the partition is revoked, reporting to the next."""
        self.position = 0
        """How far this assignment has been read. The ledger may know of more."""
        self._runtime = runtime

    def take_up(self, committed: Ledger) -> None:
        self._end_errands()
        self.ledger.merge(committed)
        for call in (self.ledger.unfinished.get(offset) for offset in self.started):
            if call:
                call.holder = None
        self.position = 0

    def put_down(self) -> Holder | None:
        """Drop the calls that have not started, and mark the others as held by this executor, if there are any."""
        self._end_errands()
        self.drop([offset for offset in self.tasks if offset not in self.started])
        if held := [self.ledger.unfinished[offset] for offset in self.started if offset in self.ledger.unfinished]:
            used = {holder.slot for holder in self.ledger.holders}
            slot = next(slot for slot in count() if slot not in used)
            holder = Holder(slot, self._runtime.token()[:8], round(self._runtime.clock(), 1))
            for call in held:
                call.holder = holder
            return holder
        return None

    def drop(self, offsets: list[int]) -> None:
        for offset in offsets:
            self.tasks.pop(offset).cancel()
            self.started.discard(offset)

    def _end_errands(self) -> None:
        while self.errands:
            self.errands.pop().cancel()

    def read_to(self, position: int) -> None:
        """Calls before here that were never delivered have been lost to retention, and must not pin the offset."""
        for offset in [offset for offset in self.ledger.unfinished if offset < position and offset not in self.tasks]:
            del self.ledger.unfinished[offset]
        self.ledger.read_to, self.position = max(self.ledger.read_to, position), position

    async def watch(self, holder: Holder, changed: Signal) -> None:
        def held() -> list[int]:
            return [offset for offset, call in self.ledger.unfinished.items() if call.holder == holder]

        async for running in handover.reports(self._runtime, self.place, holder):
            for offset in set(held()) - running:
                del self.ledger.unfinished[offset]
            self.released.notify()
            changed.notify()
            if not held():
                return
        for offset in held():
            self.ledger.unfinished[offset].holder = None
        self.released.notify()

    async def report(self, holder: Holder) -> None:
        await handover.report(self._runtime, self.place, holder, lambda: self.started)
