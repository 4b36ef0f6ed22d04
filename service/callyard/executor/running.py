"""One run of one call, and the result that it gives, whatever the tool does."""

import asyncio
from typing import Any

import structlog
from pydantic_core import to_jsonable_python

from callyard.errors import ToolError
from callyard.executor.toolbox import ServedTool
from callyard.records.base import MAX_RECORD_BYTES
from callyard.records.jsontext import dumps
from callyard.records.tools import ToolCall
from callyard.runtime import Runtime

logger = structlog.get_logger()


def result_of(call: ToolCall, content: Any, **flags: bool) -> bytes:
    ids = {"request_id": call.request_id, "tool_call_id": call.tool_call_id, "attempt": call.attempt}
    data = dumps(ids | {"content": content, "is_error": False} | flags)
    return data if len(data) <= MAX_RECORD_BYTES else too_large(call, len(data))


def too_large(call: ToolCall, size_bytes: int) -> bytes:
    said = f"The tool ran, but its result of {size_bytes:,} bytes is too large to return. Ask for less."
    return result_of(call, said, is_error=True, retry=False)


async def run_call(runtime: Runtime, tool: ServedTool, call: ToolCall, traceparent: str | None) -> bytes:
    seconds = call.timeout_seconds or tool.entry.timeout_seconds
    began_at, outcome = runtime.clock(), "ok"
    with runtime.observer.running(call, traceparent):
        try:
            async with asyncio.timeout(seconds) as timeout:
                returned = await tool.run(call)
            result = result_of(call, returned if isinstance(returned, str) else to_jsonable_python(returned))
        except ToolError as error:
            flags = {"is_error": True, "retry": error.retry, "outcome_unknown": error.outcome_unknown}
            outcome, result = "tool_error", result_of(call, str(error), **flags)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            if timeout.expired():
                said = f"The tool timed out after {seconds:g} s."
                outcome, result = "timeout", result_of(call, said, is_error=True, outcome_unknown=True)
            else:  # Its text may hold secrets.
                logger.error("tool raised", exc_info=error)
                said = f"The tool failed with {type(error).__name__}."
                outcome, result = "exception", result_of(call, said, is_error=True)
        runtime.observer.ran(call, outcome, runtime.clock() - began_at)
    return result
