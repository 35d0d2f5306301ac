"""Reading questions from JSON Lines, as GSM8K is published."""

import json
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from kvcomm import ConfigError, InvalidRequest
from kvcomm.config import fold_keys
from kvcomm_agents.files import open_text


@dataclass(frozen=True)
class Question:
    text: str
    where: str  # for error messages
    expected: str | None = None


def read_questions(path: Path, limit: int | None = None) -> list[Question]:
    """Each line is an object with a `question` and, optionally, an `answer` whose last part follows "####"."""
    with open_text(path) as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        questions = [_parse(line, f"{path}, line {number}") for number, line in islice(lines, limit)]
    if not questions:
        raise InvalidRequest(f"{path} has no questions")
    return questions


def _parse(line: str, where: str) -> Question:
    try:
        row = json.loads(line, object_pairs_hook=tuple)  # as pairs, so that a key given twice isn't lost
        if not isinstance(row, tuple):
            raise InvalidRequest(f"{where}: expected one JSON object to a line, got a {type(row).__name__}")
        fields = fold_keys(row)
    except ConfigError as error:
        raise InvalidRequest(f"{where}: {error}") from None
    except (json.JSONDecodeError, RecursionError) as error:
        raise InvalidRequest(f"{where}: expected one JSON object to a line ({getattr(error, 'msg', error)})") from None
    text, answer = fields.get("question"), fields.get("answer")
    if not isinstance(text, str) or not text.strip():
        raise InvalidRequest(f'{where}: "question" must be text that isn\'t empty; the keys here are {list(fields)}')
    if not isinstance(answer, str | int | float | None):
        raise InvalidRequest(f'{where}: "answer" must be text or a number')
    return Question(text, where, None if answer is None else str(answer).rpartition("####")[2].strip())
