"""The quality benchmark's workloads: a team, and the cases that go through it."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from kvcomm import ConfigError, InvalidRequest
from kvcomm_agents.agent import Agent
from kvcomm_agents.bench.datasets import Reading, read_hotpotqa, read_squad
from kvcomm_agents.questions import read_questions
from kvcomm_agents.team import Team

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
            team, cases = Team.find("math"), (Case(question.text) for question in read_questions(path, skip + limit))
        case "document":
            team, cases = Team.find("document"), (case for case in _documents(read_squad(path), document_words))
        case "hotpotqa":
            team, cases = Team(agents=(_PASSAGE_READER,)), (_shuffled(row) for row in read_hotpotqa(path))
        case _:
            raise ConfigError(f"unknown workload {name!r:.60}; choose from {', '.join(WORKLOADS)}")
    if not (chosen := list(islice(cases, skip, skip + limit))):
        raise InvalidRequest(
            f"{path} has no case for the {name} workload" + (f" after the first {skip}" if skip else "")
        )
    return team, chosen


def _documents(paragraphs: list[Reading], words: int) -> Iterator[Case]:
    """Paragraphs in order, joined until they are long enough. None is in two documents."""
    taken: list[Reading] = []
    for paragraph in paragraphs:
        taken.append(paragraph)
        document = "\n\n".join(text for each in taken for text in each.texts)
        if len(document.split()) >= words:
            yield Case(f"{document}\n\nQuestion: {random.Random(document).choice(taken).question}")
            taken = []


def _shuffled(row: Reading) -> Case:
    passages = random.Random(row.question).sample(row.texts, len(row.texts))
    return Case("\n\n".join([*passages, f"Question: {row.question}"]), row.texts)
