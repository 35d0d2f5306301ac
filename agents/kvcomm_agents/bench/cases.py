"""The quality benchmark's workloads: a team, and the cases that go through it."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from kvcomm import ConfigError, InvalidRequest
from kvcomm_agents.tasks.hotpotqa import Row, read_rows
from kvcomm_agents.tasks.own import Own
from kvcomm_agents.tasks.squad import Paragraph, ask_about, read_paragraphs
from kvcomm_agents.teams.agent import Agent
from kvcomm_agents.teams.team import Team

WORKLOADS = ("gsm8k", "document", "hotpotqa")

_PASSAGE_READER = Agent(
    name="reader", system="Answer the question from the passages. Be brief.", user="Passages:\n\n{user_question}"
)


@dataclass(frozen=True)
class Case:
    question: str
    preload: list[str] = field(default_factory=list)


def load_workload(name: str, path: Path, skip: int, limit: int, document_words: int) -> tuple[Team, list[Case]]:
    match name.strip().lower():
        case "gsm8k":
            team, cases = Team.find("math"), (Case(question.text) for question in Own().read(path))
        case "document":
            team, cases = Team.find("document"), (case for case in _documents(read_paragraphs(path), document_words))
        case "hotpotqa":
            team, cases = Team(agents=(_PASSAGE_READER,)), (_shuffled(row) for row in read_rows(path))
        case _:
            raise ConfigError(f"unknown workload {name!r:.60}; choose from {', '.join(WORKLOADS)}")
    if not (chosen := list(islice(cases, skip, skip + limit))):
        raise InvalidRequest(
            f"{path} has no case for the {name} workload" + (f" after the first {skip}" if skip else "")
        )
    return team, chosen


def _documents(paragraphs: list[Paragraph], words: int) -> Iterator[Case]:
    """Paragraphs that have a question, in order, joined until they are long enough. None is in two documents."""
    taken: list[Paragraph] = []
    for paragraph in (each for each in paragraphs if each.qas):
        taken.append(paragraph)
        document = "\n\n".join(each.context.strip() for each in taken)
        if len(document.split()) >= words:
            yield Case(ask_about([document], random.Random(document).choice(taken).qas[0].question))
            taken = []


def _shuffled(row: Row) -> Case:
    question = row.question.strip()
    passages = random.Random(question).sample(row.passages, len(row.passages))
    return Case("\n\n".join([*passages, f"Question: {question}"]), row.passages)
