"""The three wire formats, from the provider's side: read a history, write a reply whole or as a stream.

Deliberately independent of Callyard's codecs, so that a mistake in those shows up as a wrong answer.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import orjson

from benchmarks.script import Call, Reply

Json = dict[str, Any]

MODEL = "scripted"
INPUT_TOKENS, OUTPUT_TOKENS = 100, 20


class History(NamedTuple):
    question: str  # the last plain user message
    results: list[str]  # the tool results after it


class Format(NamedTuple):
    read: Callable[[Json], History]
    write: Callable[[Reply], Json]
    stream: Callable[[Reply], Iterator[bytes]]


def _history(items: list[Json], results_in: Callable[[Json], list[Any]]) -> History:
    results: list[str] = []
    for item in reversed(items):
        if found := results_in(item):
            results.extend(map(_text, found))
        elif item.get("role") == "user":
            return History(_text(item["content"]), results)
    raise ValueError("the history has no user message")


def _text(content: str | list[Json]) -> str:
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def _arguments(call: Call) -> str:
    return orjson.dumps(call.arguments).decode()


def _deltas(text: str) -> list[str]:
    return re.findall(r"\s*\S+", text)


def _event(type_: str, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (type_.encode(), orjson.dumps({"type": type_, **fields}))


# OpenAI Chat Completions

_CHAT = {"id": "chatcmpl-1", "created": 1, "model": MODEL}
_CHAT_USAGE = {
    "prompt_tokens": INPUT_TOKENS,
    "completion_tokens": OUTPUT_TOKENS,
    "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
}


def _read_chat(body: Json) -> History:
    return _history(body["messages"], lambda message: [message["content"]] if message["role"] == "tool" else [])


def _chat_call(call: Call, arguments: str) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.tool, "arguments": arguments}}


def _chat_finish_reason(reply: Reply) -> str:
    return "stop" if isinstance(reply, str) else "tool_calls"


def _write_chat(reply: Reply) -> Json:
    message: Json = {"role": "assistant", "content": reply}
    if not isinstance(reply, str):
        message |= {"content": None, "tool_calls": [_chat_call(call, _arguments(call)) for call in reply]}
    choice = {"index": 0, "message": message, "finish_reason": _chat_finish_reason(reply)}
    return {**_CHAT, "object": "chat.completion", "choices": [choice], "usage": _CHAT_USAGE}


def _stream_chat(reply: Reply) -> Iterator[bytes]:
    def chunk(**fields: object) -> bytes:
        return b"data: %b\n\n" % orjson.dumps({**_CHAT, "object": "chat.completion.chunk", **fields})

    def delta(finish_reason: str | None = None, **fields: object) -> bytes:
        return chunk(choices=[{"index": 0, "delta": fields, "finish_reason": finish_reason}])

    yield delta(role="assistant")
    if isinstance(reply, str):
        yield from (delta(content=text) for text in _deltas(reply))
    else:
        for index, call in enumerate(reply):
            yield delta(tool_calls=[{"index": index, **_chat_call(call, "")}])
            yield delta(tool_calls=[{"index": index, "function": {"arguments": _arguments(call)}}])
    yield delta(_chat_finish_reason(reply))
    yield chunk(choices=[], usage=_CHAT_USAGE)
    yield b"data: [DONE]\n\n"


# Anthropic Messages


def _read_anthropic(body: Json) -> History:
    def results_in(message: Json) -> list[Any]:
        blocks = [] if isinstance(message["content"], str) else message["content"]
        return [block["content"] for block in blocks if block["type"] == "tool_result"]

    return _history(body["messages"], results_in)


def _write_anthropic(reply: Reply) -> Json:
    content: list[Json]
    if isinstance(reply, str):
        content = [{"type": "text", "text": reply}]
    else:
        content = [{"type": "tool_use", "id": call.id, "name": call.tool, "input": call.arguments} for call in reply]
    return {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": MODEL,
        "content": content,
        "stop_reason": "end_turn" if isinstance(reply, str) else "tool_use",
        "stop_sequence": None,
        "usage": {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS},
    }


def _stream_anthropic(reply: Reply) -> Iterator[bytes]:
    message = _write_anthropic(reply)
    yield _event("message_start", message={**message, "content": [], "stop_reason": None})
    for index, block in enumerate(message["content"]):
        if block["type"] == "text":
            empty = {**block, "text": ""}
            deltas = [{"type": "text_delta", "text": text} for text in _deltas(block["text"])]
        else:
            empty = {**block, "input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": orjson.dumps(block["input"]).decode()}]
        yield _event("content_block_start", index=index, content_block=empty)
        yield from (_event("content_block_delta", index=index, delta=delta) for delta in deltas)
        yield _event("content_block_stop", index=index)
    ending = {"stop_reason": message["stop_reason"], "stop_sequence": None}
    yield _event("message_delta", delta=ending, usage={"output_tokens": OUTPUT_TOKENS})
    yield _event("message_stop")


# OpenAI Responses


def _read_responses(body: Json) -> History:
    if isinstance(body["input"], str):
        return History(body["input"], [])
    return _history(body["input"], lambda item: [item["output"]] if item.get("type") == "function_call_output" else [])


def _write_responses(reply: Reply) -> Json:
    output: list[Json]
    if isinstance(reply, str):
        content = [{"type": "output_text", "text": reply, "annotations": []}]
        output = [{"type": "message", "id": "msg_1", "status": "completed", "role": "assistant", "content": content}]
    else:
        output = [
            {
                "type": "function_call",
                "id": f"fc_{call.id}",
                "status": "completed",
                "call_id": call.id,
                "name": call.tool,
                "arguments": _arguments(call),
            }
            for call in reply
        ]
    return {
        "id": "resp_1",
        "object": "response",
        "created_at": 1,
        "model": MODEL,
        "status": "completed",
        "output": output,
        "usage": {
            "input_tokens": INPUT_TOKENS,
            "output_tokens": OUTPUT_TOKENS,
            "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
        },
    }


def _stream_responses(reply: Reply) -> Iterator[bytes]:
    response = _write_responses(reply)
    yield _event("response.created", response={**response, "status": "in_progress", "output": [], "usage": None})
    for index, item in enumerate(response["output"]):
        begun = {**item, "status": "in_progress"}
        where = {"item_id": item["id"], "output_index": index}
        if item["type"] == "message":
            [part] = item["content"]
            yield _event("response.output_item.added", output_index=index, item={**begun, "content": []})
            yield _event("response.content_part.added", **where, content_index=0, part={**part, "text": ""})
            for text in _deltas(part["text"]):
                yield _event("response.output_text.delta", **where, content_index=0, delta=text, logprobs=[])
        else:
            yield _event("response.output_item.added", output_index=index, item={**begun, "arguments": ""})
            yield _event("response.function_call_arguments.delta", **where, delta=item["arguments"])
        yield _event("response.output_item.done", output_index=index, item=item)
    yield _event("response.completed", response=response)


FORMATS_BY_PATH = {
    b"/v1/chat/completions": Format(_read_chat, _write_chat, _stream_chat),
    b"/v1/messages": Format(_read_anthropic, _write_anthropic, _stream_anthropic),
    b"/v1/responses": Format(_read_responses, _write_responses, _stream_responses),
}
