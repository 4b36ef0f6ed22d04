"""Committing a tool's ledgers to its group: soon after any change, and at once for a claim."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from callyard.executor.share import Share
from callyard.log.port import Commit, LogError, Member, Place
from callyard.waiting import Signal

_GATHER_SECONDS = 0.4
_RETRY_SECONDS = 0.1
_IN_DOUBT = Commit(-1)


class Claim(NamedTuple):
    share: Share
    offset: int
    confirmed: asyncio.Future[None]


class Commits:
    def __init__(self, member: Member, owned: Callable[[], list[Share]], changed: Signal) -> None:
        self.known: dict[Place, Commit] = {}
        """What the group holds."""
        self._member, self._owned, self._changed = member, owned, changed
        self._claims: list[Claim] = []
        self._claimed = Signal()
        self._lock = asyncio.Lock()

    async def claim(self, share: Share, offset: int) -> None:
        """Returns once the group has recorded that this call may have started, so that no successor will start it."""
        share.ledger.unfinished[offset].is_claimed = True
        self._claims.append(claim := Claim(share, offset, asyncio.get_running_loop().create_future()))
        self._claimed.notify()
        self._changed.notify()
        await claim.confirmed

    def take_unconfirmed(self) -> list[Claim]:
        claims, self._claims = self._claims, []
        return claims

    async def run(self) -> NoReturn:
        while True:
            await self._changed.until(lambda: self._news(self._owned()))
            await self._claimed.until(lambda: self._claims, _GATHER_SECONDS)
            try:
                await self.commit(self._owned)
            except LogError:
                await asyncio.sleep(_RETRY_SECONDS)

    async def commit(self, shares: Callable[[], list[Share]]) -> None:
        """The shares are looked at only when it is this commit's turn, for by then they may have been revoked."""
        async with self._lock:
            chosen = shares()
            news, claims = self._news(chosen), [claim for claim in self._claims if claim.share in chosen]
            if news:
                self.known |= dict.fromkeys(news, _IN_DOUBT)
                await self._member.commit(news)
                self.known |= news
            for claim in claims:
                if claim in self._claims and not claim.confirmed.cancelled():
                    self._claims.remove(claim)
                    claim.confirmed.set_result(None)

    def _news(self, shares: list[Share]) -> dict[Place, Commit]:
        commits = {share.place: share.ledger.to_commit() for share in shares}
        return {place: commit for place, commit in commits.items() if self.known.get(place) != commit}
