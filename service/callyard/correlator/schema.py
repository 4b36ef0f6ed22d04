"""Holding JSON to a JSON Schema, in words that a model can act on."""

import re
from functools import cached_property, lru_cache
from graphlib import CycleError, TopologicalSorter
from itertools import islice
from typing import Any

import jsonschema_rs

from callyard.records.base import field_name
from callyard.records.jsontext import clip, depth_of, loads, to_text

_MOST_FAULTS = 5
_DEEPEST_EXPLAINED = 4
_REFERENCE = re.compile(r'"\$(?:ref|dynamicRef|recursiveRef)":"([^"]*)"')


class BadSchema(ValueError):
    pass


class Schema:
    def __init__(self, text: str) -> None:
        self.text = text
        try:
            # `offline`: a `$ref` must not make a worker read a file or call a host.
            self._validator = jsonschema_rs.validator_for(loads(text.encode()), offline=True)
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            raise BadSchema(f"not a usable JSON Schema: {clip(str(error).splitlines()[0], 200)}") from None

    def faults(self, value: Any) -> str | None:
        if self._validator.is_valid(value):
            return None
        # Under a recursive union, finding the faults takes time and memory exponential in the value's depth.
        if self._is_recursive_union and depth_of(value) > _DEEPEST_EXPLAINED:
            return "a nested part does not fit the schema; check each part, or use fewer levels"
        return clip("; ".join(map(_describe, islice(self._validator.iter_errors(value), _MOST_FAULTS))), 2000)

    @cached_property
    def _is_recursive_union(self) -> bool:
        if '"anyOf"' not in self.text and '"oneOf"' not in self.text:
            return False
        schema = loads(self.text.encode())
        parts = {
            f"#/{section}/{name}": to_text(part)
            for section in ("$defs", "definitions")
            for name, part in schema.get(section, {}).items()
        }
        try:
            TopologicalSorter({name: _REFERENCE.findall(part) for name, part in parts.items()}).prepare()
        except CycleError:
            return True
        return not parts.keys() >= set(_REFERENCE.findall(self.text))  # Any other reference may lead back.


@lru_cache(maxsize=256)
def schema_of(text: str) -> Schema:
    return Schema(text)


def _describe(error: jsonschema_rs.ValidationError) -> str:
    # "Not valid under any of the schemas" tells a model nothing, so say what each alternative wanted.
    if branches := [branch for branch in getattr(error.kind, "context", None) or () if branch]:
        return ", or ".join(_describe(branch[0]) for branch in branches[:_MOST_FAULTS])
    message = error.message
    if len(message) > 400:  # It opens with the value, and closes with what was expected.
        message = f"{message[:100]}…{message[-300:]}"
    return f"{field_name(error.instance_path)}: {message}" if error.instance_path else message
