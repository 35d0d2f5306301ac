"""HotpotQA (Yang et al., arXiv 1809.09600): one JSON list, scored by its answers' exact match and F1."""

from collections.abc import Iterator
from pathlib import Path

from kvcomm_agents import answers
from kvcomm_agents.readers.records import Filled, Record, json_document
from kvcomm_agents.sandbox import Sandbox
from kvcomm_agents.tasks.base import Question, Task
from kvcomm_agents.tasks.squad import ask_about

_ALL_OR_NOTHING = {"yes", "no", "noanswer"}


class Row(Record):
    question: Filled
    context: list[tuple[Filled, list[str]]]  # titles, each with its sentences
    answer: str | None = None  # the test set has none

    @property
    def passages(self) -> list[str]:
        return [f"{title.strip()}: {''.join(sentences)}" for title, sentences in self.context]


def read_rows(path: Path) -> list[Row]:
    return json_document(path).read_as(list[Row], "HotpotQA's format")


class HotpotQA(Task):
    team = "brief"
    metrics = ("exact match", "F1")

    def read(self, path: Path) -> Iterator[Question]:
        for number, row in enumerate(read_rows(path), 1):
            expected = (row.answer,) if row.answer else ()
            yield Question(ask_about(row.passages, row.question), f"{path}, question {number}", expected)

    def answer(self, question: Question, reply: str) -> str:
        return answers.bare_words(reply)

    def score(self, question: Question, answer: str, sandbox: Sandbox | None) -> tuple[float, ...]:
        wanted = answers.bare_words(question.expected[0])
        same = float(answer == wanted)
        return same, same if {answer, wanted} & _ALL_OR_NOTHING else answers.word_f1(answer, wanted)
