"""What a task is: a file format, and a way of scoring replies."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from kvcomm_agents.sandbox import Sandbox


@dataclass(frozen=True)
class Question:
    text: str  # as the team reads it
    where: str  # for error messages
    expected: tuple[str, ...] = ()  # any of these is right; without any, the question isn't scored
    data: tuple[str, ...] = ()  # whatever else its task needs


class Task(ABC):
    team: ClassVar[str]  # the shipped team that suits it
    metrics: ClassVar[tuple[str, ...]] = ("accuracy",)  # the first is 0 or 1 for each question
    runs_code: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @abstractmethod
    def read(self, path: Path) -> Iterator[Question]: ...

    @abstractmethod
    def answer(self, question: Question, reply: str) -> str:
        """The final answer in a reply, in the form in which it is scored and compared between policies."""

    def score(self, question: Question, answer: str, sandbox: Sandbox | None) -> tuple[float, ...]:
        """One figure from 0 to 1 for each of the `metrics`."""
        return (float(answer in question.expected),)
