"""An MCP server on the official SDK: `mcp_server.py FOLDER [SOCKET_FD]`. It speaks HTTP if it is given a socket."""

import os
import socket
import sys
from pathlib import Path

import uvicorn
from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Image
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

server = MCPServer("notes", log_level="CRITICAL")
read_only = ToolAnnotations(read_only_hint=True)


@server.tool(name="notes.count", annotations=read_only)
def count(words: list[str]) -> int:
    """Count words."""
    if not words:
        raise ToolError("There is nothing to count.")
    return len(words)


@server.tool(annotations=read_only)
def describe(context: Context) -> dict:
    """This process, and what it was told."""
    request = context.request_context.request
    ours = [name for name in os.environ if name.startswith(("CALLYARD_", "NOTES_"))]
    return {"pid": os.getpid(), "variables": ours, "authorization": request and request.headers.get("authorization")}


@server.tool(annotations=read_only)
def draw() -> Image:
    """A picture."""
    return Image(data=b"picture", format="png")


@server.tool()
def write(text: str, then_die: bool = False) -> str:
    """Add a note."""
    with Path(sys.argv[1], "notes").open("a") as notes:
        notes.write(text)
    if then_die:
        os._exit(1)
    return "written"


if __name__ == "__main__":
    if len(sys.argv) == 2:
        server.run()
    else:
        config = uvicorn.Config(server.streamable_http_app(), log_level="critical")
        uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[2]))])
