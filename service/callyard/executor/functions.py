"""One Python function as a tool: its schema, and how a call becomes its arguments."""

import asyncio
import contextvars
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from callyard.errors import CallyardError, ToolError
from callyard.records.base import explain
from callyard.records.jsontext import dumps
from callyard.records.tools import ToolCall

Run = Callable[[ToolCall], Awaitable[Any]]

_MOST_THREADS = 1024  # Threads start only as they are needed. This bounds those that are stuck.


class Resource:
    def __init__(self, open: Callable[[], Any]) -> None:
        self.open = open
        self.value: Any = None


class _WithoutTitles(GenerateJsonSchema):
    """Titles only repeat the names, and would cost tokens in every round."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Function:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = function.__name__
        self._function = function
        self._is_async = inspect.iscoroutinefunction(function)
        self._given: dict[str, Resource | None] = {}
        """Parameters that the model does not fill: resources, and None for the call itself."""
        self._written: dict[str, str] = {}

        docs = docstring_parser.parse(inspect.getdoc(function) or "")
        self.description = "\n\n".join(filter(None, [docs.short_description, docs.long_description]))
        if not docs.blank_after_short_description:
            self.description = self.description.replace("\n\n", "\n", 1)
        try:
            self._arguments = self._model({parameter.arg_name: parameter.description for parameter in docs.params})
            schema = self._arguments.model_json_schema(schema_generator=_WithoutTitles)
        except (NameError, PydanticUserError) as error:
            cause = str(error).splitlines()[0].split(". ")[0]
            raise CallyardError(f"Tool {self.name}: {cause}: use types that JSON can hold, or a resource.") from None
        del schema["title"]
        self.schema = {"type": "object"} | schema

    def _model(self, descriptions: dict[str, str | None]) -> type[BaseModel]:
        hints = get_type_hints(self._function, include_extras=True)
        fields: dict[str, Any] = {}
        for name, parameter in inspect.signature(self._function).parameters.items():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise CallyardError(f"Tool {self.name}: the model fills parameters by name, so give {parameter} one.")
            hint = hints.get(name, Any)
            notes = get_args(hint)[1:] if get_origin(hint) is Annotated else ()
            resource = next((note for note in notes if isinstance(note, Resource)), None)
            if resource or hint is ToolCall:
                self._given[name] = resource
                continue
            if description := next((note for note in notes if isinstance(note, str)), descriptions.get(name)):
                base = get_args(hint)[0] if notes else hint
                hint = Annotated[(base, Field(description=description), *notes)]
            # Under an alias, because pydantic reserves names that are fine for a parameter, such as `json`.
            self._written[field := f"field_{len(fields)}"] = name
            fields[field] = hint, ... if parameter.default is parameter.empty else parameter.default
        config = ConfigDict(extra="forbid", alias_generator=self._written.__getitem__)
        return create_model(self.name, __config__=config, **fields)

    async def run(self, call: ToolCall) -> Any:
        try:
            parsed = self._arguments.model_validate_json(dumps(call.arguments)).__dict__
        except ValidationError as error:
            raise ToolError(f"Invalid arguments: {explain(error, call.arguments)}.", retry=False) from None
        arguments = {name: parsed[field] for field, name in self._written.items()}
        for name, resource in self._given.items():
            arguments[name] = resource.value if resource else call
        if self._is_async:
            return await self._function(**arguments)
        work = partial(contextvars.copy_context().run, self._function, **arguments)
        returned = await asyncio.get_running_loop().run_in_executor(self._threads, work)
        return await returned if inspect.isawaitable(returned) else returned  # A plain decorator on an async tool.

    @cached_property
    def _threads(self) -> ThreadPoolExecutor:
        """Each tool has its own, so that one whose threads are stuck holds up no other."""
        return ThreadPoolExecutor(_MOST_THREADS, thread_name_prefix=self.name)
