"""HumanEval (Chen et al., arXiv 2107.03374): JSON Lines, plain or gzipped. One reply to each problem gives pass@1."""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated
from uuid import uuid4

import pydantic

from kvcomm_agents import answers
from kvcomm_agents.readers.records import Filled, Record, json_lines
from kvcomm_agents.sandbox import Sandbox
from kvcomm_agents.tasks.base import Question, Task

_FUTURE = re.compile(r"(?m)^from __future__ import .*\n")  # Python takes these only at the top


class _Problem(Record):
    prompt: Filled
    entry_point: Annotated[str, pydantic.StringConstraints(strip_whitespace=True, pattern=r"^[^\W\d]\w*$")]
    test: Filled
    canonical_solution: str = ""


class HumanEval(Task):
    team = "code"
    metrics = ("pass@1",)
    runs_code = True

    def read(self, path: Path) -> Iterator[Question]:
        for found in json_lines(path):
            row = found.read_as(_Problem, "HumanEval's format")
            text = f"```python\n{row.prompt.strip()}\n```"
            yield Question(text, found.where, (row.canonical_solution,), (row.prompt, row.entry_point, row.test))

    def answer(self, question: Question, reply: str) -> str:
        return answers.code(reply, question.data[1])

    def score(self, question: Question, answer: str, sandbox: Sandbox | None) -> tuple[float, ...]:
        """The answer is the whole function, or its body. Either way the prompt comes first, for its imports."""
        assert sandbox
        prompt, name, test = question.data
        if not re.search(rf"(?m)^def {name}\(", answer) and not answer[:1].isspace():
            answer = textwrap.indent(answer, "    ")
        proof = uuid4().hex  # a program that exits early has a status of 0 too
        program = f"{prompt.lstrip()}\n{answer}\n\n{test.strip()}\n\ncheck({name})\nprint({proof!r})\n"
        ran = sandbox.run("".join(_FUTURE.findall(program)) + _FUTURE.sub("", program), name="solution")
        return (float(ran.succeeded and proof in ran.output),)
