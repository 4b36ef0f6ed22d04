"""What the operator has decided. The correlator reads it and never changes it."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, Field, PositiveInt

from callyard.correlator.offer import Catalog
from callyard.neutral import Image, Message
from callyard.records.base import Seconds


class Limits(BaseModel):
    """A request may lower the first four, and never raise them."""

    max_rounds: PositiveInt = 10
    max_total_tokens: PositiveInt = 2_000_000
    max_calls_per_round: PositiveInt = 128
    deadline_seconds: Seconds | None = None
    max_history_bytes: PositiveInt = 32_000_000
    approval_timeout_seconds: Seconds = 86_400
    dedup_window_seconds: Seconds = 86_400
    dedup_max_per_partition: Annotated[int, Field(ge=1_000)] = 100_000


@dataclass(frozen=True, slots=True)
class ModelProfile:
    system: str | None = None
    calls_tools: bool = True
    image_urls: bool = True

    def objection(self, messages: Sequence[Message], has_tools: bool) -> str | None:
        """Why this model cannot take such a conversation, if it cannot."""
        if has_tools and not self.calls_tools:
            return "tools: this model cannot call tools"
        urls = (part.url for message in messages for part in message.parts if isinstance(part, Image))
        if not self.image_urls and not all(url.startswith("data:") for url in urls):
            return "messages: this model takes an image_url only as a data: URL"
        return None


@dataclass(frozen=True, slots=True)
class Policy:
    limits: Limits
    catalog: Catalog
    models: Mapping[str, ModelProfile]
    """The first is the default."""
    gated_tools: Container[str] = ()
    """Tools that need approval whatever the catalog says."""
