"""What goes into the correlator, and what comes out.

The other events are records and replies as they are: `ToolResult`, `Command`, `Reply` and `Failure`.
"""

from dataclasses import dataclass

from callyard.correlator.conversation import Conversation
from callyard.neutral import Failure, Reply
from callyard.records.commands import Command
from callyard.records.jsontext import Json
from callyard.records.requests import Request
from callyard.records.tools import ToolResult

# Events


@dataclass(slots=True)
class Arrival:
    """A request has come home. One that could not be read is a `Failure`, and is still owed a result."""

    request_id: str
    request: Request | Failure
    digest: str
    metadata: str = "{}"
    reply_to: str | None = None
    secret: str = ""
    trace: str | None = None


@dataclass(slots=True)
class Tick:
    """Every record published before the event's time has been seen, so what is due by then is truly overdue."""


@dataclass(slots=True)
class NotDelivered:
    """These calls' topic refused them."""

    call_ids: list[str]
    reason: str


Event = Reply | Failure | ToolResult | Command | Tick | NotDelivered

# Effects


@dataclass(slots=True)
class AskModel:
    conversation: Conversation


@dataclass(slots=True)
class SendCall:
    record: Json
    trace: str | None
    needs_approval: bool = False


@dataclass(slots=True)
class SendResult:
    """The conversation is over: drop its model call too."""

    record: Json
    reply_to: str | None
    trace: str | None


@dataclass(slots=True)
class Announce:
    record: Json
    trace: str | None = None


@dataclass(slots=True)
class DeadLetter:
    """Keep the record that caused this event."""

    reason: str


@dataclass(slots=True)
class ReportBug:
    request_id: str
    error: Exception


Effect = AskModel | SendCall | SendResult | Announce | DeadLetter | ReportBug
