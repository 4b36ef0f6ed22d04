"""All the conversations of one partition."""

import math
from collections.abc import Iterator

from callyard.correlator import rules
from callyard.correlator.conversation import Conversation, Routed, Started
from callyard.correlator.journal import Entry, FactWriter, Snapshot, marks_entry, replay
from callyard.correlator.marks import CANCELLED_IN_ADVANCE, Marks
from callyard.correlator.opening import open_conversation
from callyard.correlator.policy import Policy
from callyard.correlator.signals import Announce, Arrival, DeadLetter, Effect, Event, ReportBug, Tick
from callyard.correlator.step import Step
from callyard.neutral import Failure
from callyard.records.commands import Command
from callyard.records.events import PREVIEW_LENGTH, event
from callyard.records.jsontext import clip
from callyard.records.tools import ToolResult

_BUG = Failure("internal_error", "Callyard met a fault of its own in this conversation. The worker's log has it.")
_NO_DIGEST = "f" * 16


class Correlator:
    """Routes each event to its conversation. `at` is when an event happened, and `now` is when it is handled."""

    def __init__(self, policy: Policy) -> None:
        self.conversations: dict[str, Conversation] = {}
        self.in_flight = 0
        """Open conversations, less those that only wait for people."""
        self.size_bytes = 0
        self.marks = Marks(policy.limits.dedup_window_seconds, policy.limits.dedup_max_per_partition)
        self._policy = policy
        self._facts = FactWriter()
        self._alarms: dict[str, float] = {}  # Never later than the conversation's `due`; it may be earlier.
        self._first_alarm = math.inf

    def admit(self, arrival: Arrival, at: float, now: float) -> list[Effect]:
        request_id = arrival.request_id
        running = self.conversations.get(request_id)
        known = running.started.digest if running else self.marks.digest_of(request_id)
        if known == arrival.digest:
            return [Announce(event("request_repeated", request_id, now, request_digest=known))]
        if known not in (None, CANCELLED_IN_ADVANCE):
            reason = "request_id: a different request has already used this id"
            rejection = event("request_rejected", request_id, now, reason=reason, request_digest=arrival.digest)
            return [DeadLetter(reason), Announce(rejection)]

        try:
            started, failure = open_conversation(arrival, min(at, now), self._policy)
            step = Step(Conversation(started), self._policy, at, now)
            step.facts.append(started)
            if failure:
                step.announce("request_rejected", reason=failure.message)
                step.fail(failure.code, failure.message)
            elif known == CANCELLED_IN_ADVANCE:
                rules.cancel(step)
            else:
                step.announce("request_accepted", text=clip(started.messages[-1].text, PREVIEW_LENGTH))
                rules.go_on(step)
        except Exception as error:
            return self._abandon(
                Started(request_id, arrival.digest, at, arrival.metadata, arrival.reply_to), error, now
            )
        return self._keep(step)

    def handle(self, request_id: str, happened: Event, at: float, now: float) -> list[Effect]:
        conversation = self.conversations.get(request_id)
        if conversation is None:
            return self._handle_without_conversation(request_id, happened, now)
        self._count(conversation, -1)
        step = Step(conversation, self._policy, at, now)
        try:
            rules.advance(step, happened)
        except Exception as error:
            return self._abandon(conversation.started, error, now)
        return self._keep(step)

    def _handle_without_conversation(self, request_id: str, happened: Event, now: float) -> list[Effect]:
        known = self.marks.digest_of(request_id)
        has_ended = known not in (None, CANCELLED_IN_ADVANCE)
        match happened:
            case ToolResult() if has_ended:
                return [Announce(event("late_result", request_id, now, **rules.late_result(happened)))]
            case Command(type="cancel") if not has_ended:
                if known is None:
                    self.marks.add(request_id, CANCELLED_IN_ADVANCE, now)
                reason = "No such request has arrived. It will be cancelled if it does."
                return [Announce(event("command_accepted", request_id, now, **rules.about(happened), reason=reason))]
            case Command():
                reason = "The conversation has already ended." if has_ended else "No such conversation is known."
                return [Announce(event("command_rejected", request_id, now, **rules.about(happened), reason=reason))]
        return []

    def _keep(self, step: Step) -> list[Effect]:
        conversation, request_id = step.conversation, step.conversation.started.request_id
        if step.is_over:
            self.conversations.pop(request_id, None)
            self._alarms.pop(request_id, None)
            self._facts.erase(request_id)
            self.marks.add(request_id, conversation.started.digest, step.now)
        else:
            self._facts.add(request_id, step.facts)
            alarm = self._alarms.get(request_id) or conversation.deadline
            for fact in step.facts:
                if isinstance(fact, Routed) and fact.due < alarm:
                    alarm = fact.due
            self._hold(conversation, alarm)
        return step.effects

    def _hold(self, conversation: Conversation, alarm: float) -> None:
        request_id = conversation.started.request_id
        self.conversations[request_id] = conversation
        self._count(conversation, +1)
        self._alarms[request_id] = alarm
        self._first_alarm = min(self._first_alarm, alarm)

    def _count(self, conversation: Conversation, sign: int) -> None:
        self.in_flight += sign * (not conversation.is_parked)
        self.size_bytes += sign * conversation.size_bytes

    def _abandon(self, started: Started, error: Exception, now: float) -> list[Effect]:
        """A bug fails its own conversation and no other. The state is suspect, so the result holds little of it."""
        blank = Conversation(
            Started(started.request_id, started.digest, started.at, started.metadata, started.reply_to)
        )
        if suspect := self.conversations.get(started.request_id):
            in_doubt = [r.call_id for r in suspect.routes.values() if r.at_most_once and r.stage == "published"]
            blank.unknown_outcomes = suspect.unknown_outcomes + [c for c in suspect.calls.values() if c.id in in_doubt]
        step = Step(blank, self._policy, now, now)
        step.finish("failed", error=_BUG)
        return [ReportBug(started.request_id, error), *self._keep(step)]

    # Time

    def overdue(self, at: float) -> list[str]:
        """The conversations that a `Tick` at this time would change."""
        if at < self._first_alarm:
            return []
        ringing = [request_id for request_id, alarm in self._alarms.items() if alarm <= at]
        for request_id in ringing:
            self._alarms[request_id] = self.conversations[request_id].due
        self._first_alarm = min(self._alarms.values(), default=math.inf)
        return [request_id for request_id in ringing if self._alarms[request_id] <= at]

    def tick(self, at: float, now: float) -> list[Effect]:
        return [effect for request_id in self.overdue(at) for effect in self.handle(request_id, Tick(), at, now)]

    # The journal

    def take_entries(self) -> list[Entry]:
        """All that has changed since the last call. Commit it together with the effects of the same changes."""
        return self._facts.take_entries() + [marks_entry(*change) for change in self.marks.take_changes()]

    def restore(self, snapshot: Snapshot, now: float) -> Iterator[list[Effect]]:
        """Yields after each conversation, so that the caller can let other work run."""
        self.marks.restore(snapshot.mark_pages)
        for request_id, pieces in snapshot.conversations():
            self._facts.resume(request_id, len(pieces))
            # A slow read can see a piece, and then miss its tombstone because compaction has removed it.
            if self.marks.digest_of(request_id) not in (None, CANCELLED_IN_ADVANCE):
                self._facts.erase(request_id)
                continue
            try:
                conversation = replay(pieces)
            except Exception as error:
                yield self._abandon(Started(request_id, _NO_DIGEST, now), error, now)
            else:
                self._hold(conversation, conversation.due)
                yield []
