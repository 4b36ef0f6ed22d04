"""Callyard's client. The worker and the executor are processes of their own."""

from collections.abc import Sequence
from typing import Any

import uvloop

from benchmarks.load import Ask, serve
from benchmarks.script import TOOL_NAME
from callyard import Client


def asker(client: Client, tools: Sequence[str] = (TOOL_NAME,), **request_fields: Any) -> Ask:
    async def ask(question: str) -> str | None:
        result = await client.ask(question, tools=list(tools), **request_fields)
        if result.error:
            raise RuntimeError(result.error)
        return result.content

    return ask


async def main() -> None:
    async with Client() as client:
        await serve(asker(client))


if __name__ == "__main__":
    uvloop.run(main())
