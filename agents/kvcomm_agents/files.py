"""Opening a user's text file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from kvcomm import InvalidRequest


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """UTF-8, with or without a byte order mark. A failure to open or read it is an `InvalidRequest`."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except OSError as error:
        raise InvalidRequest(f"can't read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidRequest(f"{path} isn't UTF-8 text; save it as UTF-8") from None
