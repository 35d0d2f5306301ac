"""A reply's shape as a grammar, in the Lark dialect of llguidance."""

import json
import re
from collections.abc import Mapping
from typing import Any

from kvcomm.prompt.calls import kind_of
from kvcomm.prompt.formats import NAME, ReasoningFormat, Tags, ToolFormat
from kvcomm.prompt.shape import NOTES, UNKNOWN, ReplyShape, Schema, branches
from kvcomm.prompt.syntax import Thinking

_ANY = "/(?s:.*)/"
_SPACE = r"/[ \n]{1,2}/?"
# As chat templates write JSON, so that the next turn has the same tokens, and no reply can go on in white space.
_SPACING = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_PLAIN_OBJECT = {*NOTES, "properties", "required", "additionalProperties", "$defs", "definitions"}


class Grammar:
    """Writes one grammar. `specials` are the tokens that llguidance knows only by their ids."""

    def __init__(self, shape: ReplyShape, specials: Mapping[str, int], loose: frozenset[str]) -> None:
        """The `loose` tools get any arguments."""
        self._shape, self._specials, self._loose, self._rules = shape, specials, loose, list[str]()

    def write(self, form: ToolFormat | None, reasoning: ReasoningFormat | None, thinking: Thinking) -> str:
        shape, thought, answer = self._shape, "", ""
        if reasoning and thinking != "over":
            thought = f"{self._until(reasoning.closing)} {'' if reasoning.answer else _SPACE}"
            thought = thought if thinking == "open" else f"({self._literal(reasoning.opening)} {thought})?"
            answer = self._literal(reasoning.answer)
        options = []
        if not shape.required and shape.schema is not None:
            options.append(f"{answer} {self._json(shape.schema, shape.schema, strict=True)}")
        if form and shape.tools:
            options += self._calls(form, answer, in_text=not shape.required and shape.schema is None)
        return "\n".join([f"start: {thought} ({' | '.join(options)})", *self._rules])

    def _calls(self, form: ToolFormat, answer: str, in_text: bool) -> list[str]:
        """Calls alone or, `in_text`, also any text that calls may follow."""
        head = form.head.partition(NAME)
        rest = self._rule(" | ".join(self._call(form, name) for name in self._shape.tools))
        again = f"{{0,{form.most - 1}}}" if form.most else "*"
        several = self._shape.parallel and form.between is not None
        more = f"({self._literal(f'{form.between}{head[0]}')} {rest}){again}" if several else ""
        start, calls = form.first + head[0], f"{rest} {more} {self._literal(form.last)}"
        if not in_text:
            return [f"{self._literal(start)} {calls}"]
        if answer or not form.opener:  # no mark can bring a call in after text
            text = self._without('"name":' if not form.opener else "")
            return [f"{answer} {text}", f"{self._literal(start)} {calls}"]
        mark = form.trigger or re.match(r"[<\[].*?[>\]]|\S+", start)[0]  # type: ignore[index]
        return [self._without(mark), f"{self._until(mark)} {self._literal(start[len(mark) :])} {calls}"]

    def _call(self, form: ToolFormat, name: str) -> str:
        """From its name on."""
        schema: Schema = {"type": "object", **({} if name in self._loose else self._shape.tools[name])}
        strict = name in self._shape.strict
        arguments = form.tags and self._tagged(form.tags, schema, strict)
        arguments = self._json(schema, schema, strict) if arguments is None else arguments
        return f"{self._literal(name + form.head.partition(NAME)[2])} {arguments} {self._literal(form.tail)}"

    def _tagged(self, tags: Tags, schema: Schema, strict: bool) -> str | None:
        """None if tags can't keep to the schema. The arguments are then one JSON object."""
        properties, required = schema.get("properties"), schema.get("required", [])
        if not (schema.keys() <= _PLAIN_OBJECT and isinstance(properties, Mapping) and isinstance(required, list)):
            return None
        if not all(isinstance(key, str) and key in properties for key in required):
            return None
        text = json.dumps(schema, ensure_ascii=False)
        if any(each in text for each in ('"#"', '"oneOf"', *self._specials)) or any(
            re.search('[<>"]', key) for key in properties
        ):
            return None
        parameters = []
        for key, own in properties.items():
            options, found = [], branches(own, schema)
            if UNKNOWN in found or (strict and not _tags_keep_to(found)):
                return None
            for branch in found:
                string = kind_of(branch) == "string"
                before = (tags.before if string else tags.before_json or tags.before).replace(NAME, key)
                options.append(f"{self._literal(before)} {self._value(branch, string, tags.after, schema, strict)}")
            parameters.append(self._rule(" | ".join(options)) + "?" * (key not in required))
        return " ".join(parameters)

    def _value(self, branch: Schema, string: bool, after: str, root: Schema, strict: bool) -> str:
        if not string:
            return f"{self._json(branch, root, strict)} {self._literal(after)}"
        if (values := [branch["const"]] if "const" in branch else branch.get("enum")) and isinstance(values, list):
            return "(" + " | ".join(self._literal(f"{each}{after}") for each in values) + ")"
        return f"{self._until(after.strip())} {self._literal(after[len(after.rstrip()) :])}"

    def _json(self, schema: Schema, root: Schema, strict: bool) -> str:
        whole = {**{key: root[key] for key in ("$defs", "definitions") if key in root}, **schema}
        closed = whole if re.search('"(allOf|oneOf)"', json.dumps(whole)) else _closed(whole)  # that would change those
        options = {**_SPACING, "lenient": not strict, "coerce_one_of": not strict}
        return self._rule(f"%json {json.dumps({**closed, 'x-guidance': options})}")

    def _until(self, literal: str) -> str:
        """Any text, as far as the first `literal`."""
        first, *others = self._atoms(literal)
        if first in self._specials:
            return f"{self._without(first)} {self._literal(literal)}"
        return f"{self._rule(f'{_ANY} {_quoted(first)}', '[lazy]')} {self._literal(''.join(others))}"

    def _without(self, literal: str) -> str:
        name = f"TEXT_{len(self._rules)}"
        self._rules.append(f"{name}: {_ANY}" + (f" & ~({_ANY} {_quoted(literal)} {_ANY})" if literal else ""))
        return name

    def _literal(self, text: str) -> str:
        """Cut where JSON's own tokens end. The lexer takes the longest, and couldn't come back to a `{` alone."""
        atoms = (
            [f"<[{self._specials[each]}]>"]
            if each in self._specials
            else map(_quoted, filter(None, re.split(r"(\{)", each)))
            for each in self._atoms(text)
        )
        return " ".join(each for pieces in atoms for each in pieces)

    def _atoms(self, text: str) -> list[str]:
        """Special tokens, and the stretches between them."""
        present = sorted((each for each in self._specials if each in text), key=len, reverse=True)
        return list(filter(None, re.split(f"({'|'.join(map(re.escape, present)) or '(?!)'})", text)))

    def _rule(self, body: str, options: str = "") -> str:
        self._rules.append(f"rule_{len(self._rules)}{options}: {body}")
        return f"rule_{len(self._rules) - 1}"


def _tags_keep_to(alternatives: list[Schema]) -> bool:
    """A string between tags has no quotes. So it can have no rule but a list of values, nor be told from a number."""
    strings = [each for each in alternatives if kind_of(each) == "string"]
    others = [kind_of(each) for each in alternatives if each not in strings]
    values = " ".join(str(value) for each in strings for value in (each.get("enum", ""), each.get("const", "")))
    plain = all(each.keys() <= {*NOTES, "enum", "const"} for each in strings) and "<" not in values
    return plain and (not (strings and others) or (others == ["null"] and not re.search("None|null", values)))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _closed(schema: Any) -> Any:
    """A plain object gets no properties but those that it lists, unless it says so. A model would invent some."""
    if not isinstance(schema, Mapping):
        return schema
    named = {key: schema[key] for key in ("properties", "$defs", "definitions") if isinstance(schema.get(key), Mapping)}
    closed = {**schema, **{key: {name: _closed(each) for name, each in own.items()} for key, own in named.items()}}
    closed |= {"items": _closed(schema["items"])} if "items" in schema else {}
    if isinstance(schema.get("anyOf"), list) and schema.keys() <= {*NOTES, "anyOf", "$defs"}:
        closed["anyOf"] = list(map(_closed, schema["anyOf"]))
    required = schema.get("required", [])
    listed = isinstance(required, list) and all(str(each) in named.get("properties", ()) for each in required)
    plain = "properties" in named and schema.keys() <= _PLAIN_OBJECT and listed
    return {"additionalProperties": False, **closed} if plain else closed
