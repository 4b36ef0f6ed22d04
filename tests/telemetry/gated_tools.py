"""Tools for an executor in a process of its own. Files in its folder hold it up."""

import asyncio
from pathlib import Path

from callyard import Toolbox, ToolError

tools = Toolbox()


async def pass_gate(name):
    while Path(name).exists():
        await asyncio.sleep(0.01)


@tools.resource
async def slow_start():
    await pass_gate("hold-start")
    yield


@tools.tool
async def echo(text: str) -> str:
    """Say it back, or fail if it begins with "fail"."""
    await pass_gate("hold-calls")
    if text.startswith("fail"):
        raise ToolError(text)
    return text
