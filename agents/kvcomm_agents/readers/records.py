"""JSON and JSON Lines, checked against the shape that a reader declares."""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

import pydantic

from kvcomm import ConfigError, InvalidRequest
from kvcomm.config import fold_keys
from kvcomm_agents.readers.text import kind_of, open_text

_Shape = TypeVar("_Shape")
_Place = Sequence[str | int]  # the keys and indexes that lead to a value

_BETWEEN = re.compile(r"[\s,:]*")


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("must be text that isn't empty")
    return text


Filled = Annotated[str, pydantic.AfterValidator(_not_blank)]


class _Object(dict[str, Any]):
    """It remembers its pairs, so that a key given twice isn't lost."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


class Record(pydantic.BaseModel):
    """An object of a data file. Its keys may have any letter case, and unknown ones are ignored."""

    # JSON can spell half of a character. Pydantic refuses that in any text that has a constraint.
    model_config = pydantic.ConfigDict(str_max_length=sys.maxsize)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _fold_keys(cls, fields: Any) -> Any:
        return fold_keys(fields.pairs) if isinstance(fields, _Object) else fields


@dataclass(frozen=True)
class Json:
    """One JSON value, and where it came from."""

    value: Any
    text: str
    path: Path
    line: int = 1  # on which `text` begins

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.line}"

    def read_as(self, shape: type[_Shape], form: str) -> _Shape:
        """`form` says what was expected, as in "SQuAD's format"."""
        try:
            return cast(_Shape, _adapter(cast(Any, shape)).validate_python(self.value))
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
        line = self.line + self.text.count("\n", 0, _offset(self.text, problem["loc"]))
        raise InvalidRequest(f"{self.path}, line {line}: {_explain(problem)} (expected {form})")


def json_document(path: Path) -> Json:
    with open_text(path) as file:
        return _parse(file.read(), path, 1, "not valid JSON")


def json_lines(path: Path, lists: bool = False) -> Iterator[Json]:
    """Each line is an object or, with `lists`, a list. Blank lines are skipped."""
    hint = "" if kind_of(path) == ".jsonl" else ", since it is read as JSON Lines"
    expected = f"expected one JSON object to a line{hint}"
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                found = _parse(line.rstrip(), path, number, expected)
                if not isinstance(found.value, (dict, list) if lists else dict):
                    raise InvalidRequest(f"{found.where}: {expected}, got a {type(found.value).__name__}")
                yield found


def _parse(text: str, path: Path, line: int, complaint: str) -> Json:
    try:
        return Json(json.loads(text, object_pairs_hook=_Object), text, path, line)
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        raise InvalidRequest(f"{path}, line {line}: {complaint} ({getattr(error, 'msg', error)})") from None


@cache
def _adapter(shape: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(shape)


def _explain(problem: Any) -> str:
    place = problem["loc"]
    name = ".".join(f"#{step + 1}" if isinstance(step, int) else step for step in place).replace(".#", " #")
    if problem["type"] == "missing":
        there = f"; the keys here are {list(problem['input'])!r:.200}" if isinstance(problem["input"], dict) else ""
        return f"{name!r} is missing{there}"
    if problem["type"] == "value_error":
        cause = problem["ctx"]["error"]
        return str(cause) if isinstance(cause, ConfigError) or not name else f"{name!r} {cause}"
    if problem["type"] == "string_unicode":
        return f"{name!r} holds half of a Unicode character"
    wanted = "should be an object" if problem["type"] == "model_type" else problem["msg"].removeprefix("Input ")
    return f"{repr(name) if name else 'it'} {wanted}, got {problem['input']!r:.40}"


def _offset(text: str, place: _Place) -> int:
    """Where the value at `place` begins in valid JSON, or the nearest one that holds it."""
    decode = json.JSONDecoder().raw_decode

    def skip(at: int) -> int:
        return cast(re.Match[str], _BETWEEN.match(text, at)).end()

    found = skip(0)
    for step in place:
        if text[found] not in "[{":
            break
        at, index = skip(found + 1), 0
        while text[at] not in "]}":
            key: str | int = index
            if text[found] == "{":
                name, end = decode(text, at)
                key, at = name if name == step else name.strip().lower(), skip(end)
            if key == step:
                break
            at, index = skip(decode(text, at)[1]), index + 1
        else:
            break
        found = at
    return found
