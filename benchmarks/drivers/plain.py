"""The tool-calling loop as one writes it on the openai SDK. DBOS and Temporal make this same loop durable."""

import asyncio
import functools
import json
from collections.abc import Awaitable, Callable
from typing import Any

import httpx2
import uvloop
from openai import AsyncOpenAI, DefaultAioHttpClient

from benchmarks.load import serve
from benchmarks.script import TOOL_NAME, get_weather

Message = dict[str, Any]

TOOL = {
    "type": "function",
    "function": {
        "name": TOOL_NAME,
        "description": get_weather.__doc__,
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}


@functools.cache
def openai_client() -> AsyncOpenAI:
    # aiohttp is the SDK's advice for concurrency. The pool is large enough that no request waits for a connection.
    limits = httpx2.Limits(max_connections=2000, max_keepalive_connections=2000)
    return AsyncOpenAI(http_client=DefaultAioHttpClient(limits=limits))


async def call_model(messages: list[Message]) -> Message:
    completion = await openai_client().chat.completions.create(model="scripted", messages=messages, tools=[TOOL])
    return completion.choices[0].message.model_dump(exclude_none=True)


async def converse(
    question: str,
    model: Callable[[list[Message]], Awaitable[Message]] = call_model,
    tool: Callable[[str], Awaitable[str]] = get_weather,
) -> str:
    messages: list[Message] = [{"role": "user", "content": question}]
    while calls := (reply := await model(messages)).get("tool_calls"):
        results = await asyncio.gather(*(tool(json.loads(call["function"]["arguments"])["city"]) for call in calls))
        messages.append(reply)
        for call, result in zip(calls, results, strict=True):
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return reply["content"]


if __name__ == "__main__":
    uvloop.run(serve(converse))
