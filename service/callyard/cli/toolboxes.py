"""Finding the tools that a command was pointed at."""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from callyard.errors import CallyardError

if TYPE_CHECKING:
    from callyard.executor.toolbox import Toolbox

Target = Annotated[str | None, typer.Argument(metavar="MODULE:ATTR", help="A Toolbox, found from the current folder.")]
Mcp = Annotated[str | None, typer.Option(metavar="COMMAND|URL", help="An MCP server, in place of a Toolbox.")]
McpPrefix = Annotated[str, typer.Option(metavar="TEXT", help="Put before the name of each MCP tool.")]
McpTrust = Annotated[list[str] | None, typer.Option(metavar="TOOL", help="An MCP tool that needs no approval.")]


@asynccontextmanager
async def open_toolbox(
    target: str | None, mcp: str | None, prefix: str, trusted: list[str] | None
) -> AsyncIterator["Toolbox"]:
    if target and not mcp:
        yield import_toolbox(target)
    elif mcp and not target:
        try:
            from callyard.executor.mcp_tools import mcp_toolbox
        except ImportError:
            raise CallyardError("Serving an MCP server needs the mcp extra: install callyard[mcp].") from None
        async with mcp_toolbox(mcp, prefix=prefix, trusted=frozenset(trusted or ())) as toolbox:
            yield toolbox
    else:
        raise CallyardError("Say which tools: give either MODULE:ATTR, such as my_tools:tools, or --mcp.")


def import_toolbox(target: str) -> "Toolbox":
    from callyard.executor.toolbox import Toolbox

    written, _, attribute = target.partition(":")
    name = written.removesuffix(".py").replace("/", ".").lstrip(".")
    sys.path.insert(0, str(Path.cwd()))
    try:
        module = import_module(name or target)
    except ModuleNotFoundError as error:
        if error.name and not f"{name}.".startswith(f"{error.name}."):
            raise CallyardError(f"{name} imports {error.name}, which is not installed: install it.") from None
        raise CallyardError(f"There is no module {name} in {Path.cwd()}: check MODULE:ATTR.") from None
    toolbox = getattr(module, attribute or "tools", None)
    if not isinstance(toolbox, Toolbox):
        raise CallyardError(f"{name} has no Toolbox named {attribute or 'tools'}: check MODULE:ATTR.")
    return toolbox
