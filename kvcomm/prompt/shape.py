"""ReplyShape: the tools that a reply may call, and the JSON that it must be, from OpenAI's fields."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvcomm.errors import InvalidRequest

Schema = Mapping[str, Any]
NOTES = {"type", "title", "description", "default", "examples", "$schema", "nullable"}  # that narrow a type no further
UNKNOWN: Schema = {"not": {}}  # among `branches`: alternatives that can't be listed
LARGEST_SCHEMAS = 1 << 18  # characters of JSON, for all that one grammar is made of


@dataclass(frozen=True)
class ReplyShape:
    """Without arguments, it is free text."""

    tools: Mapping[str, Schema] = field(default_factory=dict)  # each one's parameters, by its name
    strict: frozenset[str] = frozenset()  # tools whose arguments must fit their schemas
    required: bool = False  # there must be a call
    parallel: bool = True  # there may be several
    schema: Schema | None = None  # of the content

    @classmethod
    def of(
        cls, tools: Sequence[Any] | None, choice: Any = None, response_format: Any = None, parallel: bool = True
    ) -> "ReplyShape":
        described = (each.get("function", each) for each in tools or ())
        functions = {
            each["name"]: each for each in described if isinstance(each, Mapping) and isinstance(each.get("name"), str)
        }
        mode, names = _choice(choice, list(functions))
        if unknown := [name for name in names if name not in functions]:
            raise InvalidRequest(f"tool_choice names {unknown[0]!r:.60}, which isn't among the tools")
        if mode in ("required", "named") and not names:
            raise InvalidRequest("tool_choice asks for a call, and there are no tools")
        schemas = {name: functions[name].get("parameters") or {"properties": {}} for name in names}
        if wrong := [name for name, schema in schemas.items() if not isinstance(schema, Mapping)]:
            raise InvalidRequest(f"the parameters of the tool {wrong[0]!r:.60} must be a JSON schema")
        strict = frozenset(name for name in names if functions[name].get("strict") is True)
        return cls(
            schemas, strict, mode in ("required", "named"), parallel and mode != "named", _schema(response_format)
        )

    @property
    def is_binding(self) -> bool:
        """Whether it promises what only a grammar can keep."""
        return self.required or bool(self.strict) or self.schema is not None

    def check_for_grammar(self) -> None:
        if odd := [name for name in self.tools if not re.fullmatch(r"[\w.:-]+", name)]:
            raise InvalidRequest(f"a tool's name must be letters, digits and _ . : - here, got {odd[0]!r:.60}")
        try:
            size = len(json.dumps([self.schema, *self.tools.values()], allow_nan=False))
        except (TypeError, ValueError, RecursionError):
            raise InvalidRequest("a schema must be plain JSON") from None
        if size > LARGEST_SCHEMAS:
            raise InvalidRequest(f"the schemas are {size:,} characters of JSON; the limit is {LARGEST_SCHEMAS:,}")


FREE_TEXT = ReplyShape()


def _choice(choice: Any, names: list[str]) -> tuple[str, list[str]]:
    """Its mode, and the tools that it leaves."""
    match choice:
        case None | "auto" | "required":
            return choice or "auto", names
        case "none":
            return "auto", []
        case {"type": "function", "function": {"name": str(name)}}:
            return "named", [name]
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
            return mode, [name for each in tools for name in _choice(each, [])[1]]
    raise InvalidRequest(
        'tool_choice must be auto, none, required, or as in {"type": "function", "function": {"name": "add"}}'
    )


def _schema(response_format: Any) -> Schema | None:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise InvalidRequest(
        'response_format must be of the type text or json_object, or as in {"type": "json_schema", "json_schema": '
        '{"schema": {...}}}'
    )


def branches(schema: Any, root: Schema, depth: int = 8) -> list[Schema]:
    """The alternatives that `schema` allows, with local references followed. Each has at most one `type`."""
    if not isinstance(schema, Mapping):
        return [{} if schema in (None, True) else UNKNOWN]
    if not depth or (schema.keys() & {"$ref", "anyOf", "oneOf"} and len(schema.keys() - (NOTES - {"type"})) > 1):
        return [UNKNOWN]
    if isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for name in reference.split("/")[1:]:
            target = target.get(name) if isinstance(target, Mapping) else None
        return branches(target or False, root, depth - 1)
    if isinstance(options := schema.get("anyOf", schema.get("oneOf")), list):
        return [UNKNOWN] if options[16:] else [each for own in options for each in branches(own, root, depth // 2)]
    kinds = schema.get("type")
    return [{**schema, "type": kind} for kind in kinds] if isinstance(kinds, list) else [schema]
