"""One attempt at one model, over HTTP."""

import asyncio
import time
import urllib.request
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import replace
from hashlib import blake2b
from typing import Any

import aiohttp
import httpx
from httpx_aiohttp import AiohttpTransport
from httpx_sse import EventSource

from callyard.codecs import CODECS
from callyard.codecs.codec import Codec, Dialect, described
from callyard.codecs.faults import ProviderFault, classify, raise_if_error, retry_after_seconds
from callyard.models.settings import ModelSettings
from callyard.neutral import Message, Prompt, Reply
from callyard.records.jsontext import BadJson, Json, clip, dumps, loads, to_text

MAX_REPLY_BYTES = 64_000_000
_KEY_LIFETIME_SECONDS = 10  # A mounted key may be rotated under a running worker.
_CONNECT_TIMEOUT = {"timeout": {"connect": 10.0}}
_FIRST_VERSION_WITHOUT_SAMPLING = "2026-10-21"
_MALFORMED = (LookupError, TypeError, AttributeError, ValueError)

OnText = Callable[[str], None]


class Endpoint:
    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings
        self._codec = CODECS[settings.api]
        origin = blake2b(f"{settings.api} {settings.base_url} {settings.model}".encode(), digest_size=6).hexdigest()
        stand_in = to_text(settings.stand_in_reasoning) if settings.stand_in_reasoning else None
        self.dialect = Dialect(
            origin, settings.short_call_ids, settings.assistant_after_tools, settings.prompt_cache, stand_in
        )

        self._omitted = list(settings.omit)
        if settings.api == "anthropic" and settings.anthropic_version >= _FIRST_VERSION_WITHOUT_SAMPLING:
            self._omitted += ["temperature", "top_p", "top_k"]
        thinking = settings.extra_body.get("thinking")
        thinks = isinstance(thinking, dict) and thinking.get("type") == "enabled"
        self._may_force = settings.forced_choice and not thinks

        base = httpx.URL(settings.base_url)
        self._url = base.copy_with(path=f"{base.path}/{self._codec.PATH}")
        self._read_key()
        proxy = None if urllib.request.proxy_bypass(base.host) else urllib.request.getproxies().get(base.scheme)
        # httpx's own pool costs forty times the CPU at a thousand connections. Its client adds nothing that is wanted.
        self._transport = AiohttpTransport(
            limits=httpx.Limits(max_connections=None, keepalive_expiry=30), proxy=httpx.Proxy(proxy) if proxy else None
        )

    def _read_key(self) -> None:
        settings = self.settings
        self._key_read_at = time.monotonic()
        self._key = settings.read_key()
        headers = {"content-type": "application/json", "accept-encoding": "identity", "user-agent": "callyard"}
        if settings.api == "anthropic":
            headers["anthropic-version"] = settings.anthropic_version
        if self._key:
            name = settings.api_key_header or ("x-api-key" if settings.api == "anthropic" else "authorization")
            headers[name] = f"Bearer {self._key}" if name.lower() == "authorization" else self._key
        self._headers = httpx.Headers(headers | settings.headers)

    def encode(self, prompt: Prompt) -> tuple[Json, int | None]:
        """The body, and the cap on the reply that it sets."""
        settings = self.settings
        if settings.stream or settings.max_tokens:
            sampling = dict(prompt.sampling)
            if settings.max_tokens:
                sampling["max_tokens"] = min(settings.max_tokens, sampling.get("max_tokens", settings.max_tokens))
            prompt = replace(prompt, stream=prompt.stream or settings.stream, sampling=sampling)
        if not self._may_force and prompt.choice in ("required", "named"):
            prompt = replace(prompt, choice="auto")  # The correlator still holds the model to it.
        if prompt.answer_format and not settings.response_format:
            prompt = _with_instruction(replace(prompt, answer_format=None), described(prompt.answer_format))
        body = _merged(settings.extra_body, {"model": settings.model} | self._codec.encode(prompt, self.dialect))
        for name in self._omitted:
            body.pop(name, None)
        cap = body.get(self._codec.TOKEN_CAP)
        sent = {settings.rename.get(name, name): value for name, value in body.items()}
        return sent, cap if isinstance(cap, int) else None

    async def ask(self, prompt: Prompt, on_text: OnText) -> Reply:
        """Raises `ProviderFault`, with no key in its message."""
        if self.settings.api_key_file and time.monotonic() - self._key_read_at > _KEY_LIFETIME_SECONDS:
            self._read_key()
        body, cap = self.encode(prompt)
        content = bytes(memoryview(dumps(body)))  # orjson's own buffer is 4 kB at least, and this one lives long.
        request = httpx.Request("POST", self._url, headers=self._headers, content=content, extensions=_CONNECT_TIMEOUT)
        del body
        key = self._key  # It may be rotated before the reply comes.
        try:
            reply = await self._exchange(request, on_text)
        except ProviderFault as fault:
            said = str(fault).replace(key, "[key]") if key else str(fault)
            fault.args = (clip(said, 1000),)
            raise fault from None
        reply.message.origin = self.dialect.origin
        if reply.message.calls and cap and reply.tokens.output_tokens >= cap:
            reply.ending = "truncated"  # vLLM reports a call that was cut off as complete.
        return reply

    async def _exchange(self, request: httpx.Request, on_text: OnText) -> Reply:
        try:
            async with asyncio.timeout(self.settings.timeout_seconds):
                async with aclosing(await self._transport.handle_async_request(request)) as response:
                    return await read_reply(self._codec, response, on_text)
        except TimeoutError:
            raise ProviderFault("passing", f"No whole reply within {self.settings.timeout_seconds:g} s.") from None
        except (httpx.HTTPError, aiohttp.ClientError, OSError) as error:
            raise ProviderFault("passing", f"{type(error).__name__}: {error}") from None

    async def close(self) -> None:
        await self._transport.aclose()


def _with_instruction(prompt: Prompt, text: str) -> Prompt:
    """It joins the opening system message, since many chat templates take only one."""
    first, *rest = prompt.messages
    if first.role == "system":
        return replace(prompt, messages=[Message("system", (f"{first.text}\n\n{text}",)), *rest])
    return replace(prompt, messages=[Message("system", (text,)), first, *rest])


def _merged(defaults: Json, body: Json) -> Json:
    shared = [name for name in defaults if isinstance(defaults[name], dict) and isinstance(body.get(name), dict)]
    return defaults | body | {name: defaults[name] | body[name] for name in shared}


async def read_reply(codec: Codec, response: httpx.Response, on_text: OnText) -> Reply:
    """The reply's own type says whether it is a stream, since some servers ignore what was asked."""
    status, headers = response.status_code, response.headers
    try:
        if status == 200 and "text/event-stream" in headers.get("content-type", ""):
            return codec.decode(await _assemble(codec, response, on_text))
        data = b"".join([chunk async for chunk in _bounded(response)])
        if status != 200:
            raise classify(status, _error_body(data), headers.get("x-should-retry"))
        if not data or data.isspace():  # A busy gateway sends blank lines to keep the connection, then gives up.
            raise ProviderFault("passing", "The reply was empty.")
        reply = codec.decode(_checked(data))
    except ProviderFault as fault:
        fault.retry_after_seconds = max(fault.retry_after_seconds, retry_after_seconds(headers, time.time()))
        raise
    except _MALFORMED as error:
        raise ProviderFault("bad_output", f"The reply is not in the configured format ({error!r}).") from None
    on_text(reply.message.text)
    return reply


def _checked(data: bytes) -> Any:
    body = loads(data, strict=False, exact=True)
    raise_if_error(body[0] if isinstance(body, list) else body)
    return body


def _error_body(data: bytes) -> Any:
    try:
        return loads(data, strict=False)
    except BadJson:
        return data.decode(errors="replace")


async def _bounded(response: httpx.Response, ending: bytes = b"") -> AsyncIterator[bytes]:
    size, is_encoded = 0, "content-encoding" in response.headers
    assert isinstance(response.stream, httpx.AsyncByteStream)
    # httpx's decoding layers cost as much as the exchange, and only a server that ignores `identity` needs them.
    async for chunk in response.aiter_bytes() if is_encoded else response.stream:
        if (size := size + len(chunk)) > MAX_REPLY_BYTES:
            raise ProviderFault("final", f"The reply is larger than {MAX_REPLY_BYTES:,} bytes.")
        yield chunk
    yield ending


async def _assemble(codec: Codec, response: httpx.Response, on_text: OnText) -> Json:
    # Some servers leave out the blank line that closes their last event.
    framed = httpx.Response(200, headers={"content-type": "text/event-stream"}, content=_bounded(response, b"\n\n"))
    assembler, saw_done = codec.assembler(), False
    async for event in EventSource(framed).aiter_sse():
        if event.data == "[DONE]":
            saw_done = True
        elif event.data:
            try:
                on_text(assembler.feed(_checked(event.data.encode())))
            except BadJson:
                raise ProviderFault("passing", "The stream broke off in the middle of an event.") from None
    if (body := assembler.finish(saw_done=saw_done)) is None:
        raise ProviderFault("passing", "The stream ended before the reply did.")
    return body
