"""One log stream on stderr: JSON lines, or plain lines on a terminal."""

import logging
import sys
import time
from typing import Any

import structlog

from callyard.records.base import timestamp
from callyard.records.jsontext import dumps


def configure_logs(level: str) -> None:
    processors: list[Any] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        _add_time,
        structlog.processors.format_exc_info,  # Plain tracebacks: richer ones print local variables.
    ]
    factory: Any
    if sys.stderr.isatty():
        processors.append(structlog.dev.ConsoleRenderer(repr_native_str=True))
        factory = structlog.WriteLoggerFactory(sys.stderr)
    else:
        processors.append(_render)
        factory = structlog.BytesLoggerFactory(sys.stderr.buffer)
    structlog.configure(
        processors,
        structlog.make_filtering_bound_logger(level),
        logger_factory=factory,
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(handlers=[_Relay()], level=logging.WARNING, force=True)
    # aiokafka logs every retry as an error, and whole records when debugging. Callyard reports what matters of it.
    logging.getLogger("aiokafka").setLevel(logging.WARNING if level == "DEBUG" else logging.CRITICAL)


def _add_time(_: object, __: str, line: dict[str, Any]) -> dict[str, Any]:
    line["timestamp"] = timestamp(time.time())
    return line


def _render(_: object, __: str, line: dict[str, Any]) -> bytes:
    return dumps(line, default=repr)


class _Relay(logging.Handler):
    """Brings libraries' logs into the same stream."""

    def emit(self, record: logging.LogRecord) -> None:
        level = min(record.levelno // 10 * 10, logging.CRITICAL)
        structlog.get_logger().log(level, record.getMessage(), logger=record.name, exc_info=record.exc_info)
