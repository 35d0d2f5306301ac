"""SQuAD 1.1 and 2.0 (Rajpurkar et al., arXiv 1606.05250): one JSON document, scored by exact match and F1."""

from collections.abc import Iterator
from pathlib import Path

from kvcomm_agents import answers
from kvcomm_agents.readers.records import Filled, Record, json_document
from kvcomm_agents.sandbox import Sandbox
from kvcomm_agents.tasks.base import Question, Task


class _Answer(Record):
    text: str


class _Asked(Record):
    question: Filled
    answers: list[_Answer] = []  # noqa: RUF012 (pydantic copies it)
    is_impossible: bool = False


class Paragraph(Record):
    context: Filled
    qas: list[_Asked]


class _Article(Record):
    paragraphs: list[Paragraph]


class _File(Record):
    data: list[_Article]


def read_paragraphs(path: Path) -> list[Paragraph]:
    articles = json_document(path).read_as(_File, "SQuAD's format").data
    return [paragraph for article in articles for paragraph in article.paragraphs]


def ask_about(passages: list[str], question: str) -> str:
    return "\n\n".join([*map(str.strip, passages), f"Question: {question.strip()}"])


class SQuAD(Task):
    team = "brief"
    metrics = ("exact match", "F1")

    def read(self, path: Path) -> Iterator[Question]:
        rows = ((paragraph.context, asked) for paragraph in read_paragraphs(path) for asked in paragraph.qas)
        for number, (context, asked) in enumerate(rows, 1):
            expected = ("",) if asked.is_impossible else tuple(dict.fromkeys(each.text for each in asked.answers))
            yield Question(ask_about([context], asked.question), f"{path}, question {number}", expected)

    def answer(self, question: Question, reply: str) -> str:
        return answers.bare_words(reply)

    def score(self, question: Question, answer: str, sandbox: Sandbox | None) -> tuple[float, ...]:
        wanted = list(filter(None, map(answers.bare_words, question.expected))) or [""]
        return float(answer in wanted), max(answers.word_f1(answer, each) for each in wanted)
