"""`requests`: a Chat Completions body, plus a few fields."""

from hashlib import sha256
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, AliasPath, Field, field_validator, model_validator

from callyard.records.base import MAX_ID_LENGTH, BadRecord, Id, Seconds, Shape, ToolName, without_nulls
from callyard.records.jsontext import Json, dumps

Number = Annotated[float, Field(allow_inf_nan=False)]
Count = Annotated[int, Field(ge=1, lt=2**63)]


def _in_function(*names: str) -> AliasChoices:
    """Chat nests these fields under `function`; the other two formats do not."""
    return AliasChoices(AliasPath("function", names[0]), *names)


class ImageUrl(Shape):
    url: str
    """An http(s) URL, or a base64 `data:` URL."""
    detail: Literal["auto", "low", "high", "original"] | None = None

    @field_validator("url")
    @classmethod
    def _is_remote_or_inline(cls, url: str) -> str:
        if url.startswith(("https://", "http://")) or (url.startswith("data:image/") and ";base64," in url[:100]):
            return url
        raise ValueError("must be an http(s) URL or a base64 data:image/ URL")


class ContentPart(Shape):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: ImageUrl | None = None

    @model_validator(mode="after")
    def _has_its_payload(self) -> "ContentPart":
        if getattr(self, self.type) is None:
            raise ValueError(f"a part of type {self.type} needs the field {self.type}")
        return self


class CalledFunction(Shape):
    name: str
    arguments: str | Json | None = None


class ChatToolCall(Shape):
    id: str | None = None
    function: CalledFunction


class ChatMessage(Shape):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[ContentPart], Field(fail_fast=True)] | None = None
    name: str | None = None
    tool_calls: Annotated[list[ChatToolCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    is_error: bool | None = None
    """On a tool message: the call failed."""


class ToolDefinition(Shape):
    """A tool as the model should read it, in the Chat, Anthropic or Responses shape."""

    type: Literal["function", "custom"] | None = None
    name: Annotated[ToolName, Field(validation_alias=_in_function("name"))]
    description: Annotated[str | None, Field(validation_alias=_in_function("description"))] = None
    parameters: Annotated[Json | None, Field(validation_alias=_in_function("parameters", "input_schema"))] = None
    strict: Annotated[bool | None, Field(validation_alias=_in_function("strict"))] = None


class ToolChoice(Shape):
    type: Literal["function", "tool", "auto", "none", "any"]
    name: Annotated[str | None, Field(validation_alias=_in_function("name"))] = None
    disable_parallel_tool_use: bool | None = None


class AnswerSchema(Shape):
    name: str | None = None
    description: str | None = None
    schema_: Annotated[Json, Field(alias="schema")]
    strict: bool | None = None


class ResponseFormat(Shape):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: AnswerSchema | None = None


class Request(Shape):
    """Starts a conversation. Only `messages` is required."""

    request_id: Id | None = None
    """Absent, one is derived from the record's position."""
    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=100_000, fail_fast=True)]
    tools: Annotated[list[str | ToolDefinition], Field(max_length=512, fail_fast=True)] = []
    """Catalog names, or full definitions. Only these may be called."""
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    model: str | None = None
    """The name of a configured model."""
    stream: bool = False
    """Publish text deltas on `events`."""
    response_format: ResponseFormat | None = None
    metadata: Json = {}
    """Reaches tools and the result unchanged, and never the model."""
    reply_to: str | None = None
    """An existing topic under `<prefix>.results.` that takes the result."""

    max_rounds: Count | None = None
    max_total_tokens: Count | None = None
    max_calls_per_round: Count | None = None
    deadline_seconds: Seconds | None = None
    """Counted from when the request was published."""
    answer_at_cap: bool = False
    """Switch tools off for the last round, to get an answer in place of `max_rounds`."""

    max_tokens: Annotated[Count | None, Field(validation_alias=AliasChoices("max_tokens", "max_completion_tokens"))] = (
        None
    )
    temperature: Number | None = None
    top_p: Number | None = None
    top_k: int | None = None
    presence_penalty: Number | None = None
    frequency_penalty: Number | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    reasoning_effort: str | None = None
    n: Literal[1] = 1

    @property
    def tool_names(self) -> list[str]:
        return [tool if isinstance(tool, str) else tool.name for tool in self.tools]

    @property
    def sampling(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SAMPLING_FIELDS if name in self.model_fields_set}


SAMPLING_FIELDS = (
    *("max_tokens", "temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty"),
    *("seed", "stop", "reasoning_effort"),
)


def id_of(body: Json) -> str | None:
    request_id = body.get("request_id")
    if request_id is None or (isinstance(request_id, str) and request_id.strip() and len(request_id) <= MAX_ID_LENGTH):
        return request_id
    raise BadRecord(f"request_id: must be a string of 1 to {MAX_ID_LENGTH} characters, not all blank")


def digest_of(body: Json) -> str:
    """Tells a repeat of a request from a different one. Spacing, key order, nulls and `stream` do not count."""
    return sha256(dumps(without_nulls(body | {"stream": None}), sort_keys=True)).hexdigest()[:16]
