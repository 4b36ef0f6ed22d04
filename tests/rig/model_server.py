"""A Chat Completions server on loopback."""

import inspect
import json
from dataclasses import dataclass

from aiohttp import web


def chat(text=None, *calls, finish_reason="stop", usage=(100, 10), **extra):
    """A reply's body. Each call is a name and its arguments."""
    message = {"role": "assistant", "content": text, **extra}
    if calls:
        message["tool_calls"] = [
            {"id": f"call_{n}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
            for n, (name, arguments) in enumerate(calls)
        ]
    tokens = {"prompt_tokens": usage[0], "completion_tokens": usage[1]}
    return {"choices": [{"message": message, "finish_reason": finish_reason}], "usage": tokens}


def sse(*chunks, end="data: [DONE]\n\n"):
    text = "".join(f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n" for chunk in chunks) + end
    return web.Response(text=text, content_type="text/event-stream")


def error(status, message="no", headers=None, **fields):
    return web.json_response({"error": {"message": message, **fields}}, status=status, headers=headers)


def obey(body):
    """A question such as `get_weather {"city": "Oslo"}` makes that call, and the answer is its result."""
    last = body["messages"][-1]
    name, _, arguments = last["content"].partition(" ")
    if last["role"] == "user" and arguments.startswith("{"):
        return chat(None, (name, json.loads(arguments)))
    return chat(last["content"])


@dataclass
class Seen:
    path: str
    headers: dict
    body: dict


class ModelServer:
    """Gives out `replies` in order, then asks `respond`. A reply is a body, a response, or a function of the body."""

    def __init__(self):
        self.replies = []
        self.respond = obey
        self.seen = []

    async def __aenter__(self):
        app = web.Application(client_max_size=2**27)
        app.router.add_post("/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=2048).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _handle(self, request):
        body = await request.json()
        self.request = request
        self.seen.append(Seen(request.path_qs, {k.lower(): v for k, v in request.headers.items()}, body))
        reply = self.replies.pop(0) if self.replies else self.respond
        reply = reply(body) if inspect.isroutine(reply) else reply
        reply = await reply if inspect.isawaitable(reply) else reply
        return reply if isinstance(reply, web.StreamResponse) else web.json_response(reply)
