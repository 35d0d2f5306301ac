"""A results file: JSON Lines that are only ever added to, so that a kill loses at most the row being written."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import pydantic
from filelock import FileLock, Timeout

from kvcomm import ConfigError, InvalidRequest
from kvcomm_agents.sweeps.rows import FORMAT_VERSION, Result, Start

REPORT_KINDS = (".html", ".htm", ".csv")

_OPENING = f'{{"version":{FORMAT_VERSION},"kind":"'.encode()


def read_rows(path: Path) -> Iterator[Start | Result]:
    return (row for row, _ in _read(path))


class Journal:
    """What a file holds of a sweep with this config. Making it changes nothing."""

    def __init__(self, path: Path, config: dict[str, Any]) -> None:
        if path.suffix.lower() in REPORT_KINDS:
            raise ConfigError(f"results are JSON Lines, and a report is made from them; got {path}")
        if path.is_dir() or not path.parent.is_dir() or (path.exists() and not path.is_file()):
            raise ConfigError(f"results must go to a file in a folder that exists; got {path}")
        self.path, self.config = path, json.loads(json.dumps(config))
        self._ends_a_line = True
        self._scan()

    @contextmanager
    def appending(self) -> Iterator[None]:
        """For one process at a time."""
        try:
            lock = FileLock(f"{self.path}.lock", blocking=False).acquire()
            self._file: BinaryIO = self.path.open("ab", buffering=0)
        except Timeout:
            raise ConfigError(f"another run is writing to {self.path}") from None
        except OSError as error:
            raise ConfigError(f"can't write {self.path}: {error.strerror}") from None
        with lock, self._file:
            self._scan()  # another may have, while the model loaded
            self._file.truncate(self._whole_bytes)
            yield

    def add(self, row: Start | Result) -> None:
        line = row.model_dump_json().encode() + b"\n"
        try:
            if not self._ends_a_line:
                line, self._ends_a_line = b"\n" + line, True
            while line:
                line = line[self._file.write(line) :]
            os.fsync(self._file.fileno())
        except OSError as error:
            raise ConfigError(f"can't write {self.path}: {error.strerror}; run it again to resume") from None

    def _scan(self) -> None:
        self.done = self._whole_bytes = 0
        self.last_reference: Result | None = None
        self._ends_a_line, reference = True, None
        for row, line in _read(self.path) if self.path.exists() else ():
            self._whole_bytes, self._ends_a_line = self._whole_bytes + len(line), line.endswith(b"\n")
            if isinstance(row, Result):
                self.done += 1
                self.last_reference = row if row.policy == reference else self.last_reference
                continue
            reference = row.reference
            if other := [key for key in self.config if json.dumps(self.config[key]) != json.dumps(row.config.get(key))]:
                raise ConfigError(f"{self.path} holds a sweep that differs in its {other[0]}; write to another file")


def _read(path: Path) -> Iterator[tuple[Start | Result, bytes]]:
    """Each row with its bytes, which include the blank lines before it. A last row that was cut short is left out."""
    blank, begun = b"", False
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.strip():
                    blank += line
                    continue
                try:
                    row = _parse(line, begun)
                except (ValueError, RecursionError) as error:
                    if not line.endswith(b"\n") and b"\r" not in line and _OPENING.startswith(line[: len(_OPENING)]):
                        return
                    cause = error if isinstance(error, ConfigError) else "not a row of a sweep's results"
                    raise InvalidRequest(f"{path}, line {number}: {cause}") from None
                yield row, blank + line
                blank, begun = b"", True
    except OSError as error:
        raise InvalidRequest(f"can't read {path}: {error.strerror}") from None


class _Heading(pydantic.BaseModel):
    version: int
    kind: str


def _parse(line: bytes, begun: bool) -> Start | Result:
    fields = json.loads(line)
    heading = _Heading.model_validate(fields)
    if heading.version != FORMAT_VERSION:
        raise ConfigError(f"format version {heading.version} is unknown; this kvcomm reads version {FORMAT_VERSION}")
    return (Result if begun and heading.kind == "result" else Start).model_validate(fields)
