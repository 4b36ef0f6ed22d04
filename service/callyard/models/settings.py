"""The settings of one named model."""

import os
import re
import tomllib
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, field_validator, model_validator

from callyard.errors import CallyardError
from callyard.records.base import Seconds

Api = Literal["openai-chat", "anthropic", "openai-responses"]

_CREDENTIAL_HEADER = re.compile(r"authorization|api[-_]?key|secret|token$|cookie", re.IGNORECASE)
_KEY_ADVICE = "a key never goes in the settings: name its variable in api_key_env, or its file in api_key_file"


@cache
def presets() -> dict[str, dict[str, Any]]:
    return tomllib.loads(files(__package__).joinpath("presets.toml").read_text("utf-8"))


class ModelSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, hide_input_in_errors=True)

    model: Annotated[str, Field(min_length=1)]
    preset: str | None = None
    api: Api = "openai-chat"
    base_url: str
    api_key_env: Annotated[str | None, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")] = None
    api_key_file: Path | None = None
    api_key_header: str | None = None
    headers: dict[str, str] = {}
    anthropic_version: str = "2023-06-01"

    system: str | None = None
    tools: bool = True
    image_urls: bool = True
    stream: bool = False
    prompt_cache: bool = True
    max_tokens: PositiveInt | None = None
    extra_body: dict[str, Any] = {}

    fallback: str | None = None
    max_concurrency: PositiveInt = 10_000
    timeout_seconds: Seconds = 600
    retry_seconds: Annotated[float, Field(ge=0, le=86_400)] = 900

    rename: dict[str, str] = {}
    omit: list[str] = []
    forced_choice: bool = True
    short_call_ids: bool = False
    assistant_after_tools: bool = False

    @model_validator(mode="before")
    @classmethod
    def _start_from_preset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if "api_key" in given:
            raise ValueError(_KEY_ADVICE)
        if (name := given.get("preset")) is not None:
            if (preset := presets().get(str(name).strip().lower())) is None:
                raise ValueError(f"preset must be one of {', '.join(presets())}")
            return preset | given
        host = urlsplit(str(given.get("base_url"))).netloc
        for preset in presets().values():
            if "api_key_env" in preset and urlsplit(preset.get("base_url", "//?")).netloc == host != "":
                return preset | given
        return given

    @field_validator("base_url")
    @classmethod
    def _is_a_base(cls, url: str) -> str:
        parts = urlsplit(url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("must be a URL such as https://host/v1")
        if parts.password or re.search(r"(^|&)(api[-_]?)?key=", parts.query):
            raise ValueError(_KEY_ADVICE)
        path = re.sub(r"/(chat/completions|messages|responses)$", "", parts.path.rstrip("/"))
        return parts._replace(path=path or "/v1").geturl()

    @model_validator(mode="after")
    def _holds_no_key(self) -> Self:
        if any(map(_CREDENTIAL_HEADER.search, self.headers)):
            raise ValueError(f"headers: {_KEY_ADVICE}")
        return self

    def read_key(self) -> str | None:
        if self.api_key_file:
            try:
                key = self.api_key_file.expanduser().read_text("utf-8-sig").strip()
            except (OSError, UnicodeError) as error:
                cause = type(error).__name__
                raise CallyardError(f"Cannot read the key of {self.model} ({cause}): check api_key_file.") from None
        elif self.api_key_env:
            key = os.environ.get(self.api_key_env, "").strip()
        else:
            return None
        if not key or not key.isascii() or not key.isprintable():
            # A name in any other case than upper may be a key that was pasted into the wrong setting.
            variable = self.api_key_env if self.api_key_env and self.api_key_env.isupper() else "its api_key_env"
            source = self.api_key_file or variable
            raise CallyardError(f"The model {self.model} has no usable key: put it, on one line, in {source}.")
        return key
