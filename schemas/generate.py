"""Writes the JSON files in this folder from the pydantic models: `python schemas/generate.py`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, AliasPath, BaseModel
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from callyard.records.commands import Command
from callyard.records.events import Event
from callyard.records.requests import Request
from callyard.records.results import Result
from callyard.records.tools import ApprovalRequest, CatalogEntry, ToolCall, ToolResult

FOLDER = Path(__file__).parent

Json = dict[str, Any]


@dataclass(frozen=True)
class Channel:
    topic: str
    model: type[BaseModel]
    file: str
    action: str
    """What a worker does on the topic: `send` or `receive`."""
    note: str


CHANNELS = (
    Channel("requests", Request, "request", "receive", "Any key, or none."),
    Channel("results", Result, "result", "send", "Keyed by request_id. A request's reply_to takes its place."),
    Channel("catalog", CatalogEntry, "catalog-entry", "receive", "Compacted. The key must be the tool's name."),
    Channel("tools.{name}", ToolCall, "tool-call", "send", "Executors share the group that is named as the topic."),
    Channel("tool-results", ToolResult, "tool-result", "receive", "Any key, or none."),
    Channel("approvals", ApprovalRequest, "approval-request", "send", "Keyed by request_id."),
    Channel("commands", Command, "command", "receive", "Any key, or none."),
    Channel("events", Event, "event", "send", "Keyed by request_id."),
)


class AsRead(GenerateJsonSchema):
    """Adds what Callyard's readers do and pydantic's schemas leave out."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> Json:
        described, model = super().model_schema(schema), schema["cls"]
        if any(channel.model is model and channel.action == "receive" for channel in CHANNELS):
            _allow_nulls(described)
        for name, field in model.model_fields.items():
            if isinstance(field.validation_alias, AliasChoices):
                _allow_aliases(described, name, field.validation_alias.choices)
        if model is Command:
            described["if"] = {"properties": {"type": {"enum": ["approve", "deny"]}}}
            described["then"] = {"required": ["tool_call_id"], "properties": {"tool_call_id": {"type": "string"}}}
        return described


def _allow_nulls(record: Json) -> None:
    for name, field in record["properties"].items():
        notes = {key: field.pop(key) for key in ("default", "description") if key in field}
        branches = field.get("anyOf", [field])
        if name not in record["required"] and field and {"type": "null"} not in branches:
            field = {"anyOf": [*branches, {"type": "null"}]}
        record["properties"][name] = field | notes


def _allow_aliases(shape: Json, name: str, aliases: list[str | AliasPath]) -> None:
    properties, ways = shape["properties"], []
    for alias in aliases:
        if isinstance(alias, str):
            properties[alias] = properties[name]
            ways.append({"required": [alias]})
        else:
            outer, inner = alias.path
            nested = properties.setdefault(outer, {"type": ["object", "null"], "properties": {}})
            nested["properties"][inner] = properties[name]
            ways.append({"required": [outer], "properties": {outer: {"type": "object", "required": [inner]}}})
    if name in shape.get("required", ()):
        shape["required"].remove(name)
        shape.setdefault("allOf", []).append({"anyOf": ways})
    if shape.get("required") == []:
        del shape["required"]


def json_schema(model: type[BaseModel]) -> Json:
    return {"$schema": AsRead.schema_dialect} | model.model_json_schema(schema_generator=AsRead)


def asyncapi() -> Json:
    models = [(channel.model, "validation") for channel in CHANNELS]
    _, shapes = models_json_schema(models, ref_template="#/components/schemas/{model}", schema_generator=AsRead)
    channels, operations = {}, {}

    def add(topic: str, action: str, note: str, name: str, message: Json) -> None:
        key = topic.removesuffix(".{name}")
        parameters = {"prefix": {"description": "CALLYARD_TOPIC_PREFIX.", "default": "callyard"}}
        if key != topic:
            parameters["name"] = {"description": "The tool's name."}
        address = f"{{prefix}}.{topic}"
        channels[key] = {"address": address, "description": note, "parameters": parameters, "messages": {name: message}}
        operations[f"{action}-{key}"] = {"action": action, "channel": {"$ref": f"#/channels/{key}"}}

    for channel in CHANNELS:
        name = channel.model.__name__
        add(channel.topic, channel.action, channel.note, name, {"payload": {"$ref": f"#/components/schemas/{name}"}})
    headers = {name: {"type": "string"} for name in ("callyard-origin", "callyard-reason", "callyard-cut-from-bytes")}
    letter = {"contentType": "application/octet-stream", "headers": {"type": "object", "properties": headers}}
    add("dead-letters", "send", "A record that could not be used, byte for byte.", "DeadLetter", letter)

    description = "The public topics, as a worker sees them. Read them with isolation.level=read_committed."
    return {
        "asyncapi": "3.0.0",
        "info": {"title": "Callyard", "version": "1", "description": description},
        "defaultContentType": "application/json",
        "servers": {"local": {"host": "127.0.0.1:9092", "protocol": "kafka"}},
        "channels": channels,
        "operations": operations,
        "components": {"schemas": shapes["$defs"]},
    }


def files() -> dict[str, str]:
    documents = {f"{channel.file}.json": json_schema(channel.model) for channel in CHANNELS}
    documents["asyncapi.json"] = asyncapi()
    return {name: json.dumps(document, indent=2) + "\n" for name, document in documents.items()}


if __name__ == "__main__":
    for name, text in files().items():
        (FOLDER / name).write_text(text)
