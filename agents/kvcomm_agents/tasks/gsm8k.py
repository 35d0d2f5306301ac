"""GSM8K (Cobbe et al., arXiv 2110.14168): JSON Lines, whose answers end in #### and a number."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from kvcomm import InvalidRequest
from kvcomm_agents import answers
from kvcomm_agents.tasks.base import Question, Task
from kvcomm_agents.tasks.own import Own


class GSM8K(Task):
    team = "math"

    def read(self, path: Path) -> Iterator[Question]:
        for question in Own().read(path):
            if not (question.expected and answers.NUMBER.fullmatch(question.expected[0])):
                raise InvalidRequest(f"{question.where}: 'answer' must end in #### and a number")
            yield replace(question, expected=(answers.number(question.expected[0]),))

    def answer(self, question: Question, reply: str) -> str:
        return answers.number(reply)
