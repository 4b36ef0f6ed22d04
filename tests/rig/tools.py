"""Tools for tests in this process."""

import asyncio
from collections import Counter, defaultdict
from typing import Literal

from callyard import Toolbox, ToolError


class SampleTools:
    def __init__(self):
        self.toolbox = tools = Toolbox()
        self.runs = Counter()
        self.gates = defaultdict(asyncio.Event)

        @tools.tool
        async def get_weather(city: str, unit: Literal["celsius", "fahrenheit"] = "celsius") -> str:
            """Current weather for a city."""
            self.runs[city] += 1
            return f"rain in {city}"

        @tools.tool
        async def wait(gate: str) -> str:
            """Return once the test opens this gate."""
            self.runs[gate] += 1
            await self.gates[gate].wait()
            return gate

        @tools.tool(requires_approval=True)
        async def send_email(to: str, gate: str | None = None) -> str:
            """Send an email."""
            self.runs[to] += 1
            if gate:
                await self.gates[gate].wait()
            return f"sent to {to}"

        @tools.tool(max_attempts=3)
        async def flaky(label: str, failures: int) -> str:
            """Fail so many times, then succeed."""
            self.runs[label] += 1
            if self.runs[label] <= failures:
                raise ToolError(f"failure {self.runs[label]}")
            return "at last"

        @tools.tool
        async def blob(size: int) -> str:
            """Return this many characters."""
            return "x" * size
