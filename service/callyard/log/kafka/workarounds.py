"""Every place where Callyard reaches into aiokafka 0.14; the longest is in `header_names`.

Each has a test that fails once it is no longer needed.
"""

import asyncio
from contextlib import suppress
from itertools import chain
from typing import Any

from aiokafka import AIOKafkaClient, errors
from aiokafka.consumer.fetcher import PartitionRecords
from aiokafka.consumer.group_coordinator import GroupCoordinator
from aiokafka.producer import sender
from aiokafka.protocol.commit import OffsetFetchResponse_v2, OffsetFetchResponse_v3

from callyard.log.kafka import header_names

ORIGINAL_BACKOFF_SECONDS = sender.BACKOFF_OVERRIDE
original_contains_abort_marker = PartitionRecords._contains_abort_marker
original_send_to_coordinator = GroupCoordinator._send_req
original_bootstrap = AIOKafkaClient.bootstrap


def _contains_abort_marker(self: Any, batch: Any) -> bool:
    """Compaction leaves empty control batches behind, and aiokafka raises on them."""
    try:
        return bool(original_contains_abort_marker(self, batch))
    except errors.KafkaError:
        return False


async def _send_to_coordinator(self: Any, request: Any) -> Any:
    """aiokafka reads a coordinator's error on OffsetFetch as "nothing committed", and would start from the top."""
    response = await original_send_to_coordinator(self, request)
    if isinstance(response, OffsetFetchResponse_v2 | OffsetFetchResponse_v3) and response.error_code:
        self.coordinator_dead()
        raise errors.for_code(response.error_code)()
    return response


async def _bootstrap(self: Any) -> None:
    """Cancelled halfway, it would leak its connection. So it runs to its end, and the client is closed then."""
    bootstrapping = asyncio.ensure_future(original_bootstrap(self))
    try:
        await asyncio.shield(bootstrapping)
    except asyncio.CancelledError:
        ignore_outcome(bootstrapping)
        bootstrapping.add_done_callback(lambda _: ignore_outcome(asyncio.ensure_future(self.close())))
        raise


def apply() -> None:
    header_names.apply()
    AIOKafkaClient.bootstrap = _bootstrap
    PartitionRecords._contains_abort_marker = _contains_abort_marker
    GroupCoordinator._send_req = _send_to_coordinator
    # A transaction that follows another at once is told to wait for its markers, which takes about a millisecond.
    sender.BACKOFF_OVERRIDE = 0.002


def generation_of(consumer: Any) -> tuple[int, str]:
    """The public `commit` refuses partitions that are not assigned, and nothing public sends a heartbeat."""
    coordinator = consumer._coordinator
    return (coordinator.generation, coordinator.member_id) if coordinator else (-1, "")


def known_position(consumer: Any, place: Any) -> int | None:
    """The public `position` blocks for as long as a partition has none."""
    assignment = consumer._subscription.subscription.assignment
    state = assignment.state_value(place) if assignment else None
    return state.position if state and state.has_valid_position else None


def client_of(admin: Any) -> Any:
    return admin._client


def ignore_outcome(future: asyncio.Future[Any]) -> None:
    """asyncio would report an exception that nobody has looked at."""
    future.add_done_callback(lambda done: done.cancelled() or done.exception())


async def abandon(producer: Any) -> None:
    """Drop a producer at once. `stop` first flushes, and waits for ever if a record cannot be delivered."""
    producer._closed = True
    accumulator, transactions = producer._message_accumulator, producer._txn_manager
    batches = [*accumulator._pending_batches, *chain.from_iterable(accumulator._batches.values())]
    accumulator._pending_batches.update(batches)  # A batch that was being retried expects to be found there.
    accumulator.fail_all(errors.ProducerClosed())
    if task := producer._sender.sender_task:
        # The first cancellation only makes the sender wait for its requests; each later one ends one of those.
        for _ in range(50):
            if not task.cancel():
                break
            await asyncio.sleep(0)
    waiters = [waiter for batch in batches for waiter in (batch.future, batch._drain_waiter)]
    for future in filter(None, [task, transactions and transactions._transaction_waiter, *waiters]):
        ignore_outcome(future)
    with suppress(Exception):
        await producer.client.close()
