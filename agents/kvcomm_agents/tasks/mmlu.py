"""MMLU (Hendrycks et al., arXiv 2009.03300): a CSV file for each subject, without a header."""

from collections.abc import Iterator
from pathlib import Path

from kvcomm import InvalidRequest
from kvcomm_agents import answers
from kvcomm_agents.readers.tables import TABLE_KINDS, table_rows
from kvcomm_agents.readers.text import files_in
from kvcomm_agents.tasks.base import Question, Task

_LETTERS = ("A", "B", "C", "D")
_COLUMNS = ("question", "a", "b", "c", "d", "answer")
_ROW = "a question, four choices and a letter from A to D"


class MMLU(Task):
    team = "choice"

    def read(self, path: Path) -> Iterator[Question]:
        for file in files_in(path, *TABLE_KINDS):
            yield from _read_subject(file)

    def answer(self, question: Question, reply: str) -> str:
        """A reply without a letter counts if it holds the words of one choice alone."""
        said = f" {answers.bare_words(reply)} "
        choices = zip(_LETTERS, map(answers.bare_words, question.data), strict=True)
        quoted = [letter for letter, choice in choices if choice and f" {choice} " in said]
        return answers.letter(reply) or (quoted[0] if len(quoted) == 1 else "")


def _read_subject(path: Path) -> Iterator[Question]:
    order, begun = None, False
    for where, cells in table_rows(path, lambda cells: len(_trimmed(cells)) >= 6, f"rows of {_ROW}"):
        names = [cell.lower() for cell in cells]
        if "question" in names and "answer" in names:  # somebody added a header
            order = [names.index(name) for name in _COLUMNS] if set(_COLUMNS) <= set(names) else None
            continue
        if not begun and len(list(filter(None, cells))) == 1:  # or a title
            continue
        begun = True
        row = [cells[at] for at in order if at < len(cells)] if order else _trimmed(cells)
        if len(row) != 6 or not row[0] or row[5].upper() not in _LETTERS:
            raise InvalidRequest(f"{where}: expected {_ROW}; got {len(row)} cells, ending in {row[-1:]!r:.40}")
        choices = "\n".join(f"{letter}. {choice}" for letter, choice in zip(_LETTERS, row[1:5], strict=True))
        yield Question(f"{row[0]}\n{choices}", where, (row[5].upper(),), tuple(row[1:5]))


def _trimmed(cells: list[str]) -> list[str]:
    """Without the empty columns that a spreadsheet leaves at either side."""
    filled = [at for at, cell in enumerate(cells) if cell] or [0]
    return cells[filled[0] : filled[-1] + 1]
