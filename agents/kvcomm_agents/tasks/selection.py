"""Which of a file's questions to take."""

import hashlib
import json
import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from kvcomm import InvalidRequest
from kvcomm_agents.readers.tables import TABLE_KINDS
from kvcomm_agents.readers.text import files_in
from kvcomm_agents.tasks.base import Question, Task


class Selection:
    """Making it checks the rows. They are read again as they are needed, so that none is held.

    It takes the first `limit` after `skip`, or, with a `seed`, a random sample of those after `skip`, in their order.
    """

    def __init__(
        self, task: Task, path: Path, limit: int | None = None, skip: int = 0, seed: int | None = None
    ) -> None:
        self.task, self.path, self._skip, self._limit = task, path, skip, limit
        self._sample: set[int] | None = None
        # A pipe can be read only once.
        self._held = list(self._read(None)) if path.is_fifo() or path.is_char_device() else None
        if seed is not None and limit is not None:
            available = sum(1 for _ in self._read(None)) if self._held is None else len(self._held)
            self._sample = set(random.Random(seed).sample(range(available), min(limit, available)))
        digest, self._count = hashlib.sha256(), 0
        for question in self:
            digest.update(json.dumps([question.text, question.expected, question.data]).encode())
            self._count += 1
        self.checksum = digest.hexdigest()
        if not self._count:
            raise InvalidRequest(f"{path} has no questions" + (f" after the first {skip}" if skip else ""))
        self._stamps = self._read_stamps()

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Question]:
        limit = self._limit if self._sample is None else None
        questions = self._read(limit) if self._held is None else self._held[:limit]
        return (each for at, each in enumerate(questions) if self._sample is None or at in self._sample)

    def check_unchanged(self) -> None:
        """For a long run, whose questions must stay those that were counted."""
        if self._held is None and self._read_stamps() != self._stamps:
            raise InvalidRequest(f"{self.path} changed during the run; put it back as it was, and resume")

    def _read_stamps(self) -> list[tuple[int, int]]:
        files = files_in(self.path, *TABLE_KINDS)  # only MMLU comes as a folder
        return [(found.st_size, found.st_mtime_ns) for found in map(Path.stat, filter(Path.exists, files))]

    def _read(self, limit: int | None) -> Iterator[Question]:
        return islice(self.task.read(self.path), self._skip, None if limit is None else self._skip + limit)
