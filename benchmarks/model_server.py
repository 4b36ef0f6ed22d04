"""The scripted model: `python -m benchmarks.model_server PORT`.

It shares the machine with whatever is being measured, so it is a bare protocol that speaks just enough HTTP/1.1:
kept-alive POSTs with a Content-Length. A waiting request costs one timer.
"""

import asyncio
import re
import sys
from collections.abc import Iterable
from typing import cast

import orjson
import uvloop

from benchmarks.model_formats import FORMATS_BY_PATH
from benchmarks.script import Question

_CONTENT_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_END_OF_HEAD = b"\r\n\r\n"


def respond(path: bytes, body: bytes | bytearray) -> tuple[bytes, float]:
    """The HTTP response to a request, and the seconds to wait before sending it."""
    try:
        wire_format = FORMATS_BY_PATH[path]
        request = orjson.loads(body)
        history = wire_format.read(request)
        question = Question.parse(history.question)
    except (LookupError, TypeError, ValueError) as error:
        return _json(b"400 Bad Request", {"error": {"message": f"Not a scripted request: {error!r}"}}), 0
    reply = question.reply(history.results)
    response = (
        _events(wire_format.stream(reply)) if request.get("stream") else _json(b"200 OK", wire_format.write(reply))
    )
    return response, question.script.delay_seconds


def _json(status: bytes, content: object) -> bytes:
    body = orjson.dumps(content)
    return b"HTTP/1.1 %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (status, len(body), body)


def _events(events: Iterable[bytes]) -> bytes:
    """One chunk for each event, as providers send them, but all in one write."""
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(event), event) for event in events)
    return (
        b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n%b0\r\n\r\n" % chunks
    )


class Connection(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._received = bytearray()

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        head_end = received.find(_END_OF_HEAD)
        if head_end < 0:
            return
        length = _CONTENT_LENGTH.search(received, 0, head_end)
        if length is None:
            self._send(_json(b"411 Length Required", {"error": {"message": "Send a Content-Length."}}))
            self._transport.close()
            return
        body_start = head_end + len(_END_OF_HEAD)
        body_end = body_start + int(length[1])
        if len(received) < body_end:
            return
        _method, path, _rest = bytes(received[:head_end]).split(b" ", 2)
        response, delay_seconds = respond(path, received[body_start:body_end])
        del received[:body_end]
        if delay_seconds:
            asyncio.get_running_loop().call_later(delay_seconds, self._send, response)
        else:
            self._send(response)

    def _send(self, response: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(response)


async def serve(port: int) -> None:
    server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", port, backlog=16_384)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
