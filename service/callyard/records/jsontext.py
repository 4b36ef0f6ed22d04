"""JSON in and out, with values intact.

jiter reads, because it keeps integers of any size and can refuse a repeated key. orjson writes.
"""

import re
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any

import jiter
import orjson
from pydantic_core import to_jsonable_python

Json = dict[str, Any]
Verbatim = orjson.Fragment
"""JSON text that `dumps` embeds as it is."""

# Escaped backslashes and whole pairs are matched so that they are stepped over.
_SURROGATE_ESCAPE = re.compile(rb"\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(\\u[dD][89a-fA-F][0-9a-fA-F]{2})")


class BadJson(ValueError):
    """The text is not usable JSON; the message says why."""


def loads(data: bytes, *, strict: bool = True, exact: bool = False) -> Any:
    """Parse UTF-8 JSON of up to 200 levels. Half a surrogate pair, as a cut emoji leaves, becomes U+FFFD.

    `strict` refuses what has no single meaning: NaN, Infinity and repeated keys. `exact` keeps every digit of a
    decimal, as an object that only `dumps` understands.
    """
    data = data.removeprefix(b"\xef\xbb\xbf")
    try:
        return jiter.from_json(
            data,
            allow_inf_nan=not strict,
            catch_duplicate_keys=strict,
            cache_mode="keys",
            float_mode="lossless-float" if exact else "float",
        )
    except ValueError as error:
        if (mended := _without_half_pairs(data)) != data:
            return loads(mended, strict=strict, exact=exact)
        cause = str(error).replace("recursion limit exceeded", "nested more than 200 levels deep")
        if strict and cause.startswith(("expected value", "invalid number")) and re.search(rb"NaN|Infinity", data):
            cause += " (JSON has no NaN or Infinity)"
        raise BadJson(f"not valid UTF-8 JSON: {clip(cause, 200)}") from None


def _without_half_pairs(data: bytes) -> bytes:
    has_surrogates = b"\\ud" in data or b"\\uD" in data
    return _SURROGATE_ESCAPE.sub(lambda match: rb"\ufffd" if match[1] else match[0], data) if has_surrogates else data


def load_object(data: bytes | None, *, strict: bool = True, exact: bool = False) -> Json:
    value = loads(data or b"", strict=strict, exact=exact)
    if not isinstance(value, dict):
        kind = "a string" if isinstance(value, str) else "an array" if isinstance(value, list) else "a single value"
        raise BadJson(f"not a JSON object, but {kind}")
    return value


def _unusual(value: object) -> Any:
    """An exact decimal, or whatever else pydantic can write: a model, a set, a `Decimal`."""
    return Verbatim(bytes(value)) if isinstance(value, jiter.LosslessFloat) else to_jsonable_python(value)


def dumps(value: Any, *, sort_keys: bool = False, default: Callable[[Any], Any] = _unusual) -> bytes:
    option = orjson.OPT_SORT_KEYS if sort_keys else 0
    try:
        return orjson.dumps(value, default, option)
    except orjson.JSONEncodeError:
        return orjson.dumps(writable(value), default, option)


def to_text(value: Any) -> str:
    return dumps(value).decode()


def writable(value: Any) -> Any:
    """The value without the two things that orjson refuses: lone surrogates and integers beyond 64 bits."""
    match value:
        case str():
            return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        case int() if value.bit_length() > 63:
            return Verbatim(str(value))
        case dict():
            return {writable(str(key)): writable(item) for key, item in value.items()}
        case list() | tuple():
            return [writable(item) for item in value]
        case _ if is_dataclass(value):
            return {field.name: writable(getattr(value, field.name)) for field in fields(value)}
    return value


def depth_of(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


def clip(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def byte_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())
