"""An MCP server's tools as a toolbox."""

import asyncio
import os
import shlex
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import structlog
from mcp import Client, ConnectionClosedError, MCPError, SessionNotFoundError, StdioServerParameters
from mcp.client.oauth import BearerAuth
from mcp.types import CallToolResult, TextContent, TextResourceContents, Tool

from callyard.correlator.offer import legal_name
from callyard.errors import CallyardError, ToolError
from callyard.executor.toolbox import Toolbox
from callyard.records.tools import ToolCall
from callyard.waiting import Signal, stop

_CONNECT_SECONDS = 120  # A server started with npx or uvx may first have to be downloaded.

logger = structlog.get_logger()


@asynccontextmanager
async def mcp_toolbox(
    server: str, *, prefix: str = "", trusted: frozenset[str] = frozenset()
) -> AsyncIterator[Toolbox]:
    """`server` is a URL or a command line. A tool needs approval unless it is marked read-only, or is `trusted`."""
    connection = _Connection(server)
    holding = asyncio.create_task(connection.hold())
    try:
        toolbox = Toolbox()
        for tool in await connection.list_tools():
            is_read_only = bool(tool.annotations and tool.annotations.read_only_hint)
            toolbox.add(
                partial(connection.call, tool.name),
                name=legal_name(prefix + tool.name),
                description=tool.description or tool.title or tool.name,
                parameters=tool.input_schema,
                requires_approval=not is_read_only and tool.name not in trusted,
                at_most_once=not is_read_only,
            )
        yield toolbox
    finally:
        await stop(holding)


class _Connection:
    def __init__(self, server: str) -> None:
        self._server = server
        self._client: Client | None = None
        self._failure: BaseException | None = None
        self._changed = Signal()

    def _new_client(self) -> Client:
        if self._server.startswith(("http://", "https://")):
            token = os.environ.get("CALLYARD_MCP_TOKEN", "").strip()
            return Client(self._server, auth=BearerAuth(token) if token else None)
        command, *arguments = shlex.split(self._server)
        without_our_secrets = {name: value for name, value in os.environ.items() if not name.startswith("CALLYARD_")}
        return Client(StdioServerParameters(command=command, args=arguments, env=without_our_secrets))

    async def hold(self) -> None:
        """The SDK wants a connection opened and closed by one task. This one also opens it again when it breaks."""
        while True:
            try:
                async with self._new_client() as self._client:
                    self._changed.notify()
                    await self._changed.until(lambda: self._client is None)
            except Exception as error:
                self._client, self._failure = None, error
                while isinstance(self._failure, ExceptionGroup):
                    self._failure = self._failure.exceptions[0]
                self._changed.notify()
                await asyncio.sleep(1)
            logger.warning("connecting to the MCP server again")

    async def list_tools(self) -> list[Tool]:
        await self._changed.until(lambda: self._client or self._failure, _CONNECT_SECONDS)
        if self._client is None:
            cause = type(self._failure).__name__ if self._failure else "no answer"
            raise CallyardError(f"Cannot connect to the MCP server ({cause}): check --mcp.")
        page = await self._client.list_tools()
        tools = list(page.tools)
        while page.next_cursor:
            page = await self._client.list_tools(cursor=page.next_cursor)
            tools += page.tools
        return tools

    async def call(self, name: str, call: ToolCall) -> Any:
        await self._changed.until(lambda: self._client)
        client = self._client
        assert client
        try:
            result = await client.call_tool(name, call.arguments)
        except (ConnectionClosedError, SessionNotFoundError):
            if self._client is client:
                self._client = None
                self._changed.notify()
            raise ToolError("The connection to the tool's server broke.", outcome_unknown=True) from None
        except MCPError as error:
            raise ToolError(str(error)) from None
        if result.is_error:
            raise ToolError(_text_of(result))
        return _text_of(result) or result.structured_content


def _text_of(result: CallToolResult) -> str:
    texts = []
    for block in result.content:
        payload = getattr(block, "resource", block)
        if isinstance(payload, TextContent | TextResourceContents):
            texts.append(payload.text)
        else:
            texts.append(f"[{block.type}: {getattr(payload, 'uri', 'left out, since a result holds only text')}]")
    return "\n".join(texts)
