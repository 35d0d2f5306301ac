"""Reading SQuAD and HotpotQA in the formats that their authors publish."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvcomm import ConfigError, InvalidRequest
from kvcomm.config import fold_keys
from kvcomm_agents.files import open_text


@dataclass(frozen=True)
class Reading:
    """Texts, and a question about them."""

    texts: list[str]
    question: str


def read_hotpotqa(path: Path) -> list[Reading]:
    """Each row's passages, with their titles."""

    def rows(data: Any) -> Iterator[Reading]:
        for row in _list(data):
            passages = [f"{_text(title)}: {''.join(_list(sentences))}" for title, sentences in _list(row["context"])]
            yield Reading(passages, _text(row["question"]))

    return _read(path, "HotpotQA", rows)


def read_squad(path: Path) -> list[Reading]:
    """Each paragraph that has a question, with its first."""

    def paragraphs(data: Any) -> Iterator[Reading]:
        for article in _list(data["data"]):
            for paragraph in _list(article["paragraphs"]):
                if questions := _list(paragraph["qas"]):
                    yield Reading([_text(paragraph["context"])], _text(questions[0]["question"]))

    return _read(path, "SQuAD", paragraphs)


def _read(path: Path, name: str, parse: Callable[[Any], Iterator[Reading]]) -> list[Reading]:
    with open_text(path) as file:
        text = file.read()
    try:
        return list(parse(json.loads(text, object_pairs_hook=fold_keys)))
    except KeyError as error:
        raise InvalidRequest(f"{path} isn't in {name}'s format: the key {error} is missing") from None
    except json.JSONDecodeError as error:
        raise InvalidRequest(f"{path}, line {error.lineno}: not valid JSON, which {name} is: {error.msg}") from None
    except (ConfigError, TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"{path} isn't in {name}'s format: {error}") from None


def _list(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise TypeError(f"expected a list, got {value!r:.40}")
    return value


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise TypeError(f"expected text, got {value!r:.40}")
    return value.strip()
